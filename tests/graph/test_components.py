"""Graph analysis, against the enumeration of all policies of small models."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from jaxbellman.graph.components import find_end_components, find_terminating_rows
from jaxbellman.graph.rows import compute_offsets
from jaxbellman.models.table import TransitionTable
from tests.references_undiscounted import enumerate_policies, generate_model


@pytest.mark.parametrize("seed", range(30))
def test_end_components_and_sure_termination_match_enumeration(seed):
    model = transitions, rewards, terminal = generate_model(seed)
    transitions = np.where(terminal[:, None, None], 0, transitions)
    states, actions = np.nonzero(np.where(terminal[:, None], [True, False], rewards > -np.inf))
    rows = csr_array(transitions[states, actions])
    table = TransitionTable(
        states, actions, rows, 0.0 * states, terminal, 0.0 * terminal, None, 1.0 * terminal[states]
    )
    can_recur, can_terminate = np.zeros(rewards.shape, bool), np.zeros(rewards.shape, bool)
    for policy in enumerate_policies(model):
        pairs = np.arange(policy.size), policy
        reaches = np.linalg.matrix_power(np.eye(policy.size) + transitions[pairs], policy.size) > 0
        recurrent = np.all(reaches <= reaches.T, axis=1) & ~terminal
        can_recur[pairs] |= recurrent
        can_terminate[pairs] |= ~(reaches @ recurrent)
    inner = find_end_components(table, np.ones(states.size, bool))[1]
    assert inner.tolist() == can_recur[states, actions].tolist()
    terminating = table.any_by_state(find_terminating_rows(table))
    assert terminating.tolist() == can_terminate.any(axis=1).tolist()


def test_offsets_beyond_int32_do_not_overflow():
    offsets = compute_offsets(np.full(3, 2**30, np.int32))
    assert offsets.tolist() == [0, 2**30, 2**31, 3 * 2**30]
