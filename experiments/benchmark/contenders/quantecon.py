"""QuantEcon's DiscreteDP. A sweep is a loop over models built in advance."""

import copy
import warnings

import numpy as np
from quantecon.markov import DiscreteDP, backward_induction

from experiments.benchmark import arrays, families
from experiments.benchmark.contenders import prepare_subprocess

_SWEEP_COUNTS = {"MPI 20": 20, "PI": None, "MPI 100": 100, "MPI 5": 5}


def list_settings(workload, model):
    if workload.kind in ("finite", "fresh"):
        return ["backward induction" if workload.kind == "finite" else "PI"]
    if workload.kind == "solve":
        return list(_SWEEP_COUNTS)
    # In a sweep, each solve may start from the previous solution.
    names = [f"{method}{start}" for start in (", warm start", "") for method in _SWEEP_COUNTS]
    return [f"{name}, dense" for name in names] + names if workload.kind == "slips" else names


def prepare_call(workload, model, setting):
    if workload.kind == "fresh":
        code = f"from quantecon.markov import DiscreteDP\nV = DiscreteDP(R, P, {workload.discount})"
        return prepare_subprocess(model, code + ".solve('policy_iteration').v")
    problems = _build_problems(workload, model, dense="dense" in setting)
    if workload.kind == "finite":
        return lambda: backward_induction(problems[0], workload.horizon)[0]
    # Its values are within half of epsilon.
    sweep_count, options = _SWEEP_COUNTS[setting.split(",")[0]], {"max_iter": 10**7}
    if sweep_count:
        options |= {
            "method": "modified_policy_iteration",
            "k": sweep_count,
            "epsilon": 2 * workload.tol,
        }

    def run():
        values = []
        for problem in problems:
            start = values[-1] if values and "warm" in setting else None
            values.append(problem.solve(v_init=start, **options).v)
        return values[0] if workload.kind == "solve" else values

    return run


def _build_problems(workload, model, dense):
    if workload.kind == "slips":
        models = (families.replace_slip(model, slip) for slip in workload.slips)
        return [_build_problem(model, workload.discount, dense) for model in models]
    discounts = np.atleast_1d(workload.discount)
    shared = _build_problem(model, discounts[0], dense)
    problems = [copy.copy(shared) for _ in discounts]
    for problem, discount in zip(problems, discounts, strict=True):
        problem.beta = discount
    return problems


def _build_problem(model, discount, dense):
    warnings.filterwarnings("ignore", "infinite horizon solution methods are disabled")
    if isinstance(model, arrays.Dense):
        return DiscreteDP(model.rewards, model.transitions, discount)
    if dense:
        tensor = model.to_matrix().toarray().reshape(*model.rewards.shape, -1)
        return DiscreteDP(model.rewards, tensor, discount)
    available = model.rewards > -np.inf
    rows = model.to_matrix()[available.ravel()]
    return DiscreteDP(model.rewards[available], rows, discount, *np.nonzero(available))
