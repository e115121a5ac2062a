"""mdpsolver, a C++ library that takes nested lists."""

from itertools import pairwise

import mdpsolver
import numpy as np

from experiments.benchmark import arrays

SINGLE_USE = True


def list_settings(workload, model):
    if isinstance(model, arrays.Savings):
        return []  # It does not support unavailable actions.
    return ["mpi", "vi"] if workload.kind == "average" else ["mpi"]


def prepare_call(workload, model, setting):
    matrix, action_count, solver = model.to_matrix(), model.rewards.shape[1], mdpsolver.model()

    def to_nested_lists(entries):
        rows = [entries[start:end].tolist() for start, end in pairwise(matrix.indptr)]
        return [
            rows[offset : offset + action_count] for offset in range(0, len(rows), action_count)
        ]

    is_average = workload.kind == "average"
    solver.mdp(
        discount=0.5 if is_average else workload.discount,
        rewards=model.rewards.tolist(),
        tranMatProbs=to_nested_lists(matrix.data),
        tranMatColumns=to_nested_lists(matrix.indices),
    )

    def run():
        criterion = "average" if is_average else "discounted"
        solver.solve(algorithm=setting, tolerance=2 * workload.tol, criterion=criterion)
        return np.array(solver.getValueVector())

    return run
