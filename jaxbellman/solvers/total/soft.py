"""Prepares an analysed table for the compiled solver, for a temperature or a named method."""

import numpy as np

from jaxbellman.graph.components import find_end_components, find_terminating_rows
from jaxbellman.models.base import MDP
from jaxbellman.models.entries import Entries, from_entries
from jaxbellman.models.table import UNIT_ROUNDOFF, TransitionTable
from jaxbellman.solvers.total.optimal import UnboundedValueError
from jaxbellman.solvers.total.reduction import Quotient

_MAX_SWEEPS = 2000


def build_model(table: TransitionTable, source: MDP) -> MDP:
    """The table as a model with one more state for the exit. Action k is a state's k-th row."""
    rows, size = np.arange(table.num_rows), table.num_states
    entries = Entries(
        table.states,
        rows - table.row_offsets[table.states],
        np.concatenate([table.entry_rows, rows]),
        np.concatenate([table.entry_successors, np.full(rows.size, size)]),
        np.concatenate([table.transitions.data, table.exit_probabilities]),
        table.rewards,
    )
    model = from_entries(entries, np.arange(size + 1) == size, source.dtype).validate()
    return model._replace(rounding=model.rounding + source.rounding)


def check_soft_cycles(quotient: Quotient, temperature: float) -> None:
    """Raise `UnboundedValueError` where rewards and entropy have no finite total."""
    original, table = quotient.original, quotient.table
    # In a cycle of zero rewards any choice earns entropy, and can be repeated without limit.
    has_choice = quotient.inner & (np.diff(original.row_offsets) > 1)[original.states]
    if has_choice.any():
        raise UnboundedValueError(quotient.groups[original.states[has_choice.argmax()]], True)
    labels, inner = find_end_components(table, np.ones(table.num_rows, bool))
    if not inner.any():
        return
    states, cycles = np.unique(table.states[inner]), table.select_rows(np.flatnonzero(inner))
    labels, values = np.unique(labels[states], return_inverse=True)[1], np.zeros(table.num_states)
    for _ in range(_MAX_SWEEPS):
        advantages = cycles.compute_advantages(values)
        best = cycles.max_by_state(advantages)
        weights = np.exp((advantages - best[cycles.states]) / temperature)
        residuals = best[states] + temperature * np.log(np.bincount(cycles.states, weights)[states])
        # A component's reward per step lies between its least and its greatest residual.
        may_lose = residuals <= UNIT_ROUNDOFF**0.5 * (abs(values[states]) + temperature)
        gains = np.bincount(labels, may_lose)[labels] == 0
        if gains.any():
            raise UnboundedValueError(states[gains.argmax()], True)
        if residuals.max() < 0:
            return
        values[states] += residuals / 2
    # The compiled certificate decides the remaining cycles, but does not see those of dead ends.
    undecided = (residuals >= 0) & ~table.any_by_state(find_terminating_rows(table))[states]
    if undecided.any():
        raise UnboundedValueError(states[undecided.argmax()], False)
