"""The policy to evaluate: uniform, or a table of state, action and, optionally, probability."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
lazy import pandas as pd

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.cli.labels import LabelIndex, get_labels
from jaxbellman.errors import ModelError
from jaxbellman.io.limits import wrap_read_errors
from jaxbellman.io.table_reader import Schema, check_not_empty, read_table
from jaxbellman.models.arguments import Index, PolicyLike
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks

_SCHEMA = Schema(required=("state", "action"), optional=("probability",))


def read_policy(source: str) -> Callable[[MDP], PolicyLike]:
    """Return a function from a validated model to the policy that `source` defines for it."""
    if source == "uniform":
        return _build_uniform_policy
    path = Path(source)
    with wrap_read_errors(path):
        frame = read_table(path, _SCHEMA)
        frame = frame[frame["action"] != ""]  # `solve` writes no action at a terminal state.
        check_not_empty(frame)

    @lru_cache(1)
    def convert_frame(
        states: Sequence[Hashable], actions: Sequence[Hashable]
    ) -> tuple[PolicyLike, np.ndarray]:
        with wrap_read_errors(path):
            return _convert_frame(frame, states, actions)

    def get_policy(mdp: MDP) -> PolicyLike:
        policy, is_listed = convert_frame(*get_labels(mdp))
        checks, terminal = Checks(mdp.labels), mdp.terminal
        checks.require(
            get_array_namespace(terminal).asarray(terminal) | is_listed,
            lambda state: f"{path} gives no action for {checks.format_state(state)}.",
        )
        return policy

    return get_policy


def _build_uniform_policy(mdp: MDP) -> PolicyLike:
    weights = jnp.asarray(mdp.mask, mdp.dtype)
    return weights / weights.sum(axis=1, keepdims=True)


def _convert_frame(
    frame: pd.DataFrame, states: Sequence[Hashable], actions: Sequence[Hashable]
) -> tuple[PolicyLike, np.ndarray]:
    """Return the policy, and (S,) flags of the states that `frame` lists."""
    state_index, action_index = LabelIndex(states, "state"), LabelIndex(actions, "action")
    is_stochastic = "probability" in frame
    pairs, first_lines = [], dict[Hashable, int]()
    for line, state, action in frame[["state", "action"]].itertuples():
        try:
            pair = state_index.get_index(state), action_index.get_index(action)
        except ModelError as error:
            raise ModelError(f"Line {line}: {error}") from None
        if (first := first_lines.setdefault(pair if is_stochastic else pair[0], line)) != line:
            suffix = (
                f", action {action!r}"
                if is_stochastic
                else ". To mix actions, add a column probability"
            )
            raise ModelError(f"Lines {first} and {line} both list state {state!r}{suffix}.")
        pairs.append(pair)
    rows, columns = np.array(pairs, int).reshape(-1, 2).T
    is_listed = np.bincount(rows, minlength=len(states)) > 0
    if is_stochastic:
        probabilities = np.zeros((len(states), len(actions)))
        probabilities[rows, columns] = frame["probability"]
        return probabilities, is_listed
    indices = np.full(len(states), -1)
    indices[rows] = columns
    return Index(indices), is_listed
