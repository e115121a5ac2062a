"""What the graph alone decides about the total reward."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxbellman.graph.components import (
    RowMask,
    StateMask,
    find_end_components,
    find_reaching_states,
    find_shortest_paths,
    prune_rows,
)
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.host import Policy, RowVector, StateVector


@dataclass(frozen=True)
class Quotient:
    """A table with each maximal end component as one state, whose inner rows exit instead.

    Attributes:
        groups: the state of `table` for each state of `original`.
        inner: the rows of `original` that lie inside a component.
        origins: the row of `original` for each row of `table`.
    """

    original: TransitionTable
    table: TransitionTable
    groups: Int[np.ndarray, " S"]
    inner: RowMask
    origins: Int[np.ndarray, " R"]

    @classmethod
    def from_table(cls, original: TransitionTable, allowed: RowMask) -> Self:
        """Collapse the end components of the allowed rows."""
        groups, inner = find_end_components(original, allowed)
        table, rows = original.terminate_rows(inner), np.arange(original.num_rows)
        if groups.max() + 1 == original.num_states:
            return cls(original, table, np.arange(original.num_states), inner, rows)
        table, origins = table.merge_states(groups, rows)
        return cls(original, table, groups, inner, origins)

    def expand_policy(self, policy: Policy) -> tuple[Policy, StateMask]:
        """The equivalent policy of the original, and the states that choose an inner row.

        In a component, the other states move to the one that has the chosen row.
        """
        chosen = np.zeros_like(self.inner)
        chosen[self.origins.take(policy)] = True
        if self.table.num_states < self.original.num_states:
            policy = find_shortest_paths(self.original, self.inner | chosen, chosen)
        return policy, (chosen & self.inner).take(policy)


class ExactStates(NamedTuple):
    """The states of a reachability problem whose value is its least or greatest payoff.

    Attributes:
        values: that payoff, and NaN at the other states.
        rows: the rows that keep the value of such a state.
        error: how far rounding of the payoffs can move a value.
    """

    values: StateVector
    rows: RowMask
    error: float


class Payoffs(NamedTuple):
    """The rewards of a problem that earns only on termination, such as a reach probability.

    Every value is then a mean of payoffs, so it lies between `low` and `high`.

    Attributes:
        values: each row's total reward given that it ends the process, or NaN if it cannot.
        errors: bounds on the rounding of `values`.
        ends: the states whose rows all exit. Entering one counts as ending.
    """

    values: RowVector
    errors: RowVector
    ends: StateMask
    low: float
    high: float

    @classmethod
    def from_table(cls, table: TransitionTable) -> Self | None:
        """None if a row that cannot end the process has a reward."""
        ends = ~table.any_by_state(table.exit_probabilities < 1)
        probabilities = table.transitions @ ends.astype(float) + table.exit_probabilities
        if np.any((probabilities == 0) & (table.rewards != 0)):
            return None
        end_values = np.where(ends, table.max_by_state(table.rewards), 0)
        end_errors = np.where(ends, table.max_by_state(table.reward_errors), 0)
        values = (table.rewards + table.transitions @ end_values) / probabilities
        values[ends.take(table.states)] = np.nan
        if np.isnan(values).all():
            return None
        ratio = 2 * table.probability_error + 4 * UNIT_ROUNDOFF
        errors = table.reward_errors + ratio * abs(table.rewards)
        errors += table.transitions @ (end_errors + ratio * abs(end_values))
        errors /= probabilities
        if table.underflow_threshold:
            # A probability that underflowed may be any smaller one. That matters unless the row has
            # no reward, and the end's value is the row's payoff.
            data, at_end = table.transitions.data, ends.take(table.entry_successors)
            inexact = at_end & (data <= table.underflow_threshold)
            entry_payoffs = values.take(table.entry_rows)
            gaps = abs(end_values.take(table.entry_successors) - entry_payoffs)
            matters = (gaps > ratio * abs(entry_payoffs)) | (table.rewards != 0)[table.entry_rows]
            shifts = table.sum_by_row(np.where(inexact, data * gaps, 0)) + np.finfo(float).tiny
            reliable = table.sum_by_row(data * (at_end & ~inexact)) + table.exit_probabilities
            errors += np.where(table.any_by_row(inexact & matters), shifts / reliable, 0)
        # Where a reward is a sum of probabilities, its payoff is an integer but for rounding.
        is_integer = abs(values - values.round()) <= np.minimum(errors, 4 * ratio * abs(values))
        rounded = np.where(is_integer, values.round(), values)
        errors += abs(rounded - values)
        return cls(rounded, errors, ends, float(np.nanmin(rounded)), float(np.nanmax(rounded)))

    def find_exact_states(self, table: TransitionTable) -> ExactStates:
        """Graph analysis, for a table in which every policy terminates."""
        all_rows, continuing = np.ones(table.num_rows, bool), ~self.ends
        at_low = continuing & ~find_reaching_states(table, all_rows, self.values > self.low)
        high_rows = prune_rows(table, ~(self.values < self.high))
        at_high = continuing & table.any_by_state(high_rows)
        values = np.where(at_high, self.high, np.where(at_low, self.low, np.nan))
        rows = np.where(at_high.take(table.states), high_rows, at_low.take(table.states))
        # The error of any other payoff matters only if it crosses `high`.
        excess = self.values + self.errors - self.high
        excess = np.maximum(excess, np.where(rows, self.errors, 0))
        return ExactStates(values, rows, float(np.nanmax(excess)))
