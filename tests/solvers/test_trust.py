"""A seeded sample of `tests.trust`, and checks that it detects each kind of failure."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from tests.references import as_fractions, compute_exact_values
from tests.trust.checks import Failure, check_solution, is_well_conditioned
from tests.trust.generators import generate_inputs
from tests.trust.programs import BATCH_SIZE, PROGRAMS, get_program, run_compiled
from tests.trust.reference import Reference
from tests.trust.run import run_seeds

SAMPLE = (
    "hard, dense, float64, jit reverse, S=6",
    "hard, dense, float32, eager, S=6, vector discount",
    "soft, factored, float32, vmap forward, S=8",
    "finite, dense, float32, vmap forward, S=6, vector discount",
    "total, dense, float64, eager, S=5",
    "average, dense, float64, eager, S=5",
)


def find_program(name):
    [program] = [program for program in PROGRAMS if str(program) == name]
    return program


@pytest.mark.parametrize("name", SAMPLE)
def test_first_batch_of_a_program_has_no_failure(name):
    program = find_program(name)
    start = next(seed for seed in count(0, BATCH_SIZE) if get_program(seed) == program)
    outcomes = list(run_seeds(range(start, start + BATCH_SIZE)))
    assert [outcome for outcome in outcomes if outcome.is_failure] == []
    assert "converged" in {outcome.kind for outcome in outcomes}


@pytest.mark.parametrize(
    "kind", ["false bound", "wrong derivative", "refusal", "suboptimal policy", "runaway"]
)
def test_corrupted_solution_is_reported(kind):
    program = find_program(SAMPLE[0])
    description = "uniform rows, normal rewards, discount 0.9"
    inputs = next(x for seed in count() if (x := generate_inputs(program, seed))[1] == description)[
        0
    ]
    [(solution, derivative)] = run_compiled(program, [inputs])
    assert check_solution(program, inputs, solution, derivative) == "converged"

    rewards = inputs.parameters.rewards
    changes = {
        "false bound": {"values": solution.values + 3 * solution.error_bound},
        "refusal": {"values": solution.values * np.nan, "status": np.int32(2)},
        "suboptimal policy": {"policy": np.where(rewards > -np.inf, rewards, np.inf).argmin(1)},
        "runaway": {"iterations": np.int32(10_000)},
    }
    if kind == "wrong derivative":
        derivative = [1.001 * leaf for leaf in derivative]
    with pytest.raises(Failure, match=kind):
        check_solution(program, inputs, replace(solution, **changes.get(kind, {})), derivative)


def test_extended_precision_reference_agrees_with_fractions():
    program = find_program(SAMPLE[0])._replace(form="sparse", shape=(12, 2, None))
    for seed in range(4):
        inputs, _ = generate_inputs(program, seed)
        reference = Reference(program, inputs)
        expected = reference.solve()
        leading = expected.values.astype(float)
        values = as_fractions(leading) + as_fractions(expected.values - leading)
        error = abs(values - compute_exact_values(*inputs.parameters)).max()
        limit = 4 * reference.epsilon * reference.compute_effective_horizon() * abs(leading).max()
        assert float(error) <= limit


def test_float32_is_well_conditioned_up_to_a_discount_of_0_999():
    assert is_well_conditioned("float32", 1 / (1 - float(np.float32(0.999))), 1.0)
    assert not is_well_conditioned("float32", 1 / (1 - 0.9999), 1.0)
    assert not is_well_conditioned("float32", 10, 1e-38)
