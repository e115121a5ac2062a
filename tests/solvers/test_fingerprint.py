"""Checksums tell problems apart by what their models compute."""

import numpy as np
import pytest

import jaxbellman as jb
from jaxbellman.solvers.fingerprint import RARE_TRANSITIONS, compute_fingerprint


def build_model(probability, successor):
    transitions = np.eye(40, dtype=np.float32)[:, None]
    transitions[0, 0, [0, 1, successor]] = 0.5, 0.5 - probability, probability
    return jb.DenseMDP(transitions, np.ones(40, np.float32)).validate()


@pytest.mark.parametrize("successor", [2, 17, 19])
@pytest.mark.parametrize(
    ("first", "second", "matches"),
    [(1e-6, 1e-5, False), (1e-20, 2e-20, False), (0, 1e-12, False), (1e-6, 1.0000002e-6, True)],
)
def test_tiny_probabilities_are_compared_relatively(successor, first, second, matches):
    first, second = (
        compute_fingerprint(build_model(probability, successor), 0.9, None)[RARE_TRANSITIONS]
        for probability in (first, second)
    )
    assert first.matches(second.sums) == matches
