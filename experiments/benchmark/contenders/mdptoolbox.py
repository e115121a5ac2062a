"""pymdptoolbox. Its validation densifies sparse matrices, so it skips large sparse models."""

import warnings

from mdptoolbox import mdp

from experiments.benchmark import arrays

SINGLE_USE = True


def list_settings(workload, model):
    if workload.kind == "average":
        return ["relative value iteration"]
    return ["PI"] if isinstance(model, arrays.Dense) else []


def prepare_call(workload, model, setting):
    warnings.simplefilter("ignore")
    if workload.kind == "average":
        matrix, action_count = model.to_matrix(), model.rewards.shape[1]
        matrices = [matrix[action::action_count] for action in range(action_count)]
        solver = mdp.RelativeValueIteration(matrices, model.rewards, 2 * workload.tol, 10**7)
    else:
        matrices = model.transitions.transpose(1, 0, 2).copy()
        solver = mdp.PolicyIteration(matrices, model.rewards, workload.discount)

    def run():
        solver.run()
        return solver.V

    return run
