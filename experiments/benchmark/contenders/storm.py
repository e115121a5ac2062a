"""Storm's sound methods, at their default relative precision of 1e-6."""

import numpy as np
import stormpy
from stormpy import datastructures, environments, models


def list_settings(workload, model):
    return ["default", "optimistic value iteration", "sound value iteration", "interval iteration"]


def prepare_call(workload, model, setting):
    environment = environments.sound()
    if setting != "default":
        method = environments.MinMaxMethod.__members__[setting.upper().replace(" ", "_")]
        environment.solver().min_max().method = method
    mdp, operator = _build_mdp(model), "P" if model.is_reachability else "R"
    queries = [
        stormpy.parse_property(f'{operator}{direction}=? [F "target"]')
        for direction in ("min", "max")
    ]

    def run():
        results = (stormpy.model_checking(mdp, query, environment=environment) for query in queries)
        return [result.get_value(model.initial) for result in results]

    return run


def _build_mdp(model):
    state_count, entries = model.target.size, model.transitions.sorted_indices().tocoo()
    builder = datastructures.SparseMatrixBuilder(0, 0, 0, False, True, 0)
    lists = entries.row, entries.col, entries.data, model.row_offsets[:-1]
    builder.add_next_values(*(array.tolist() for array in lists))
    labels = models.StateLabeling(state_count)
    for name, states in (("init", [model.initial]), ("target", np.flatnonzero(model.target))):
        labels.add_label(name)
        labels.set_states(name, datastructures.BitVector(state_count, list(map(int, states))))
    rewards = models.SparseRewardModel(optional_state_action_reward_vector=model.rewards.tolist())
    components = models.SparseModelComponents(builder.build(), labels, {"": rewards})
    return models.SparseMdp(components)
