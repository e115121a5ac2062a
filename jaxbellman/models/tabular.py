"""Checks on tables with a row for each state and action: rewards, flags and probabilities."""

from typing import Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, PyTree, Real

from jaxbellman._backend.tracing import get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.rounding import CAST_TERMS, CheckedArray, Rounding, cast_floats
from jaxbellman.models.rows import (
    PADDED,
    CheckedRows,
    compute_expected_rewards,
    find_unavailable_rows,
)
from jaxbellman.models.validation import (
    ArrayInput,
    Checks,
    as_array,
    as_flags,
    as_numbers,
    encode_flags,
)

# Why the rewards at a terminal state are its value: all rewards were given per state, or terminal
# values were given by themselves. With None, those rewards are ignored and the value is 0.
type TerminalRewards = Literal["per_state", "explicit"] | None


class CheckedTable(NamedTuple):
    """The result of `check_table`.

    Attributes:
        inputs: the fields of the user's model.
        derived: `rewards`, `nonterminal_mask` and the reward counts in `rounding`.
        is_used: whether each action is available, at a nonterminal state.
        rows: the checked probabilities, if there are any.
    """

    inputs: dict[str, PyTree]
    derived: dict[str, PyTree]
    is_used: Bool[CheckedArray, "S A"]
    rows: CheckedRows


def check_table(
    checks: Checks,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    probabilities: Real[CheckedArray, "S A K"] | None,
    rewards: ArrayInput,
    mask: ArrayInput | None = None,
    terminal: ArrayInput | None = None,
    terminal_values: ArrayInput | None = None,
    copy: bool = True,
) -> CheckedTable:
    """Check the arguments of a model of `shape` (S, A, K), or (S, A) without `probabilities`.

    `copy` is passed to `Checks.check_rows`.
    """
    if 0 in shape:
        raise ModelError(f"A model needs a state, an action and an outcome, not shape {shape}.")
    rewards = as_numbers(rewards, "rewards", dtype)
    if rewards.shape not in (shapes := [shape[:rank] for rank in range(1, len(shape) + 1)]):
        listed = ", ".join(map(str, shapes[:-1]))
        raise ModelError(f"rewards must have shape {listed} or {shape}, not {rewards.shape}.")
    terminal = as_flags(terminal, shape[:1], "terminal", default=False)
    mask = as_flags(mask, shape[:2], "mask", default=True)
    terminal_rewards: TerminalRewards = None if terminal_values is None else "explicit"
    if rewards.ndim == 1 and terminal_values is None:
        terminal_rewards, terminal_values = "per_state", rewards
    terminal_values = check_terminal_values(checks, terminal_values, terminal, dtype)

    stored, rounding = cast_floats(rewards, dtype), Rounding(reward_terms=CAST_TERMS)
    if probabilities is not None and rewards.ndim == 3:
        is_unavailable = find_unavailable_rows(PADDED, probabilities, rewards)
    else:
        stored = stored.reshape(shape[0], -1)
        is_unavailable = rewards.reshape(shape[0], -1) == -np.inf
    is_used = mask & ~is_unavailable & ~terminal[:, None]
    rows = None
    if probabilities is not None:
        rows = checks.check_rows(probabilities, is_used, dtype, copy=copy)

    expected, outcome_rewards = stored, None
    if rows is not None and probabilities is not None and rewards.ndim == 3:
        expected, rounding = compute_expected_rewards(
            rows, probabilities, rewards, is_used, checks.from_leaves
        )
        # A row that was set to zeros must stay unavailable when the leaves are checked again.
        outcome_rewards = _fill((is_unavailable & ~rows.is_proper)[..., None], -np.inf, stored)
        if terminal_rewards:
            values = terminal_values[:, None, None]
            outcome_rewards = _fill(terminal[:, None, None], values, outcome_rewards)
    if expected.shape != shape[:2]:
        expected = get_array_namespace(expected).repeat(expected, shape[1], axis=1)
    # A NaN that stands at an unavailable action is dropped, and an overflow to -inf is refused.
    expected = checks.check_rewards(expected, is_used)
    expected = _fill(terminal[:, None], terminal_values[:, None], expected)
    checks.require_action(PADDED.any(is_used) | terminal)

    inputs = {
        "rewards": expected if outcome_rewards is None else None,
        "outcome_rewards": outcome_rewards,
        "mask_sign": encode_flags(mask, dtype),
        "terminal_sign": encode_flags(terminal, dtype),
        "terminal_rewards": terminal_rewards,
    }
    nonterminal_mask = (~terminal).astype(dtype)
    derived = {"rewards": expected, "nonterminal_mask": nonterminal_mask, "rounding": rounding}
    return CheckedTable(inputs, derived, is_used, rows)  # type: ignore[arg-type]


def check_terminal_values(
    checks: Checks,
    terminal_values: ArrayInput | None,
    terminal: Bool[CheckedArray, " S"],
    dtype: DTypeLike,
) -> Float[CheckedArray, " S"]:
    """Finite values at terminal states, by default 0, and 0 at the other states."""
    if terminal_values is None:
        return np.zeros(terminal.shape, dtype)
    values = as_array(terminal_values, "terminal_values")
    if values.shape not in ((), terminal.shape):
        raise ModelError(f"terminal_values must have shape {terminal.shape}, not {values.shape}.")
    xp = get_array_namespace(values, terminal)
    values = xp.where(terminal, cast_floats(values, dtype), 0)
    checks.require(
        xp.isfinite(values),
        lambda state: (
            f"The value at terminal {checks.format_state(state)} is {values[state]}. "
            "It must be finite."
        ),
    )
    return values


def read_terminal_values(rewards: Real[CheckedArray, "S ..."]) -> Real[CheckedArray, " S"]:
    """Each state's largest reward, or +inf if it has a NaN, which XLA's maximum could skip."""
    xp = get_array_namespace(rewards)
    rewards = as_numbers(rewards, "rewards", float)
    return xp.where(xp.isnan(rewards), np.inf, rewards).reshape(len(rewards), -1).max(axis=1)


def _fill(
    condition: Bool[CheckedArray, "..."], values: CheckedArray | float, array: CheckedArray
) -> CheckedArray:
    """`where(condition, values, array)`, without a copy if `condition` is known to be false."""
    if not is_traced(condition) and not condition.any():
        return array
    return get_array_namespace(condition, values, array).where(condition, values, array)
