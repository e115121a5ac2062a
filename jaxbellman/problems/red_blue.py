"""The red/blue game."""

from itertools import product

import numpy as np

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.models.base import MDP
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.models.validation import as_array
from jaxbellman.problems.parameters import Scalar, check_count

_MAX_ROUNDS = 22


def red_blue(rounds: int = 3, noise: Scalar = 0.1) -> MDP:
    """Say red or blue `rounds` times; the other colour comes out with probability `noise`.

    Args:
        rounds: the length of a full sequence, which is terminal. Its value is +1 if most of it is
            red, and -1 otherwise.
        noise: the probability of the other colour.

    Returns:
        A `SparseMDP` whose states are the sequences "start", "r", "b", "rr" and so on.

    Example:
        >>> round(float(jb.solve(jb.problems.red_blue(), 0.99).value_of("start")), 5)
        0.91596
    """
    check_count(rounds, "rounds", 1, _MAX_ROUNDS)
    sequences = ["".join(item) for n in range(rounds + 1) for item in product("rb", repeat=n)]
    states, shape = np.arange(len(sequences)), (len(sequences), 2, 2)
    terminal = states >= len(sequences) // 2
    children = np.where(terminal[:, None], states[:, None], 2 * states[:, None] + [1, 2])
    rewards = terminal * np.array([1 if 2 * item.count("r") > rounds else -1 for item in sequences])
    error_rate = as_array(noise, "noise")
    xp = get_array_namespace(error_rate)
    rows = xp.broadcast_to(xp.where(np.eye(2, dtype=bool), 1 - error_rate, error_rate), shape)
    mdp = SparseMDP(np.broadcast_to(children[:, None], shape), rows, rewards, terminal=terminal)
    return mdp.with_labels(["start", *sequences[1:]], ["red", "blue"])
