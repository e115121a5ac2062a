"""MDPax's value iteration on its own version of the stock problem."""

import jax
from mdpax.problems.perishable_inventory.de_moor_single_product import DeMoorSingleProductPerishable
from mdpax.solvers.value_iteration import ValueIteration

jax.config.update("jax_enable_x64", True)

SINGLE_USE = True


def list_settings(workload, model):
    return ["batches of 1024", "batches of 256"]


def prepare_call(workload, model, setting):
    problem = DeMoorSingleProductPerishable(
        max_useful_life=model.life, lead_time=model.lead_time, issue_policy="fifo"
    )
    options = {"max_batch_size": int(setting.split()[-1]), "verbose": 0}
    solver = ValueIteration(
        problem=problem, gamma=workload.discount, epsilon=workload.tol, **options
    )
    return lambda: solver.solve(max_iterations=10**5).values.block_until_ready()
