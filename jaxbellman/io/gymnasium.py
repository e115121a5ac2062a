"""Models from Gymnasium's tabular environments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from gymnasium import Env

from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.validation import infer_float_dtype

# The wrappers that leave the states, actions and rewards of an episode unchanged. A subclass of
# one may not, so the exact class is compared.
_SAFE_WRAPPERS = {
    *("Wrapper", "TimeLimit", "Autoreset", "OrderEnforcing", "PassiveEnvChecker"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("AddWhiteNoise", "ObstructView"),
    *("ArrayConversion", "JaxToNumpy", "JaxToTorch", "NumpyToTorch"),
}


def from_gymnasium(env: "Env") -> MDP:
    """Build a model from the table `env.unwrapped.P`, with the same state and action indices.

    Args:
        env: a tabular environment, inside no wrapper that changes states, actions or rewards.
            A time limit is not part of the model.

    Returns:
        A model without rewards after a `terminated` transition. If such a transition enters a state
        in which an episode can also continue, as in Taxi, it leads instead to an added terminal
        state, which has the last index.

    Example:
        >>> import gymnasium
        >>> jb.from_gymnasium(gymnasium.make("FrozenLake-v1")).num_states
        16
    """
    base: Any = getattr(env, "unwrapped", env)
    _check_environment(env, base)
    (states, actions), pairs, outcomes = _flatten_table(base.P)
    state_count = len(base.P)
    if states.min() < 0 or states.max() >= state_count:
        raise ModelError(f"The states of P must be numbered from 0 to {state_count - 1}.")
    probabilities, successors, rewards, terminated = outcomes.T
    for entry in np.flatnonzero(~np.isin(successors, np.arange(state_count)))[:1]:
        raise ModelError(
            f"A successor at state {states[pairs[entry]]}, action {actions[pairs[entry]]} is "
            f"{successors[entry]:g}, but states run from 0 to {state_count - 1}."
        )
    sources, successors = states[pairs], successors.astype(np.int64)
    ends = (probabilities != 0) & (terminated != 0)
    continues = (probabilities != 0) & (terminated == 0)

    def to_mask(indices: Int[np.ndarray, " N"]) -> Bool[np.ndarray, " S"]:
        return np.bincount(indices, minlength=state_count) > 0

    # A final state is terminal if its own transitions have no effect, or no episode acts in it.
    has_effect = to_mask(sources[continues | (ends & (rewards != 0))])
    is_initial = np.asarray(getattr(base, "initial_state_distrib", 1)) > 0
    is_active = has_effect & (is_initial | to_mask(successors[continues]))
    terminal = (to_mask(successors[ends]) & ~is_active) | ~to_mask(states)
    if (redirected := ends & ~terminal[successors] & ~terminal[sources]).any():
        successors[redirected], terminal = (
            state_count,
            np.pad(terminal, (0, 1), constant_values=True),
        )
    entries = Entries(states, actions, pairs, successors, probabilities, rewards, per_entry=True)
    return from_entries(entries, terminal, infer_float_dtype())


def _check_environment(env: Any, base: Any) -> None:
    if not isinstance(getattr(base, "P", None), dict | list | tuple):
        raise ModelError(
            f"{type(base).__name__} has no table of transitions, P. Pass an environment that has "
            "one, such as gymnasium.make('FrozenLake-v1'), or write a FunctionalMDP."
        )
    if getattr(base, "fickle_passenger", False):
        raise ModelError(
            "Taxi's table omits the rule that fickle_passenger=True adds, so its solution would be "
            "wrong. Use fickle_passenger=False."
        )
    while env is not base:
        package, name = type(env).__module__.partition(".")[0], type(env).__name__
        if package not in ("gymnasium", "gym") or name not in _SAFE_WRAPPERS:
            raise ModelError(
                f"The wrapper {name} may change states, actions or rewards, which the table P does "
                "not show. To solve the environment without it, pass env.unwrapped."
            )
        env = env.env


def _flatten_table(
    table: Any,
) -> tuple[Int[np.ndarray, "2 L"], Int[np.ndarray, " E"], Float[np.ndarray, "E 4"]]:
    """Return the state and action of each pair, the pair of each outcome, and the outcomes."""
    try:
        by_pair = {
            (state, action): outcomes
            for state, by_action in _get_items(table)
            for action, outcomes in _get_items(by_action)
            if len(outcomes)
        }
        indices = np.array(list(by_pair)).astype(np.int64, casting="safe")
        pairs = np.repeat(np.arange(len(by_pair)), list(map(len, by_pair.values())))
        outcomes = np.array([*outcomes for outcomes in by_pair.values()], float)
        return indices.reshape(len(by_pair), 2).T, pairs, outcomes.reshape(pairs.size, 4)
    except TypeError, ValueError:
        raise ModelError(
            "P[state][action] must list (probability, next_state, reward, terminated), for states "
            "and actions that are integers from 0. For other labels, use from_outcomes."
        ) from None


def _get_items(table: Any) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, dict) else enumerate(table)
