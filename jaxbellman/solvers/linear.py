"""The linear equation of a policy's Markov chain."""

from functools import partial

from jax import Array

from jaxbellman.linalg.solve import LinearSystem, solve_linear
from jaxbellman.models.base import MDP
from jaxbellman.solvers.execution import Planner, map_members
from jaxbellman.solvers.selection import SolvePlan


def build_system(
    plan: SolvePlan, chain: MDP, weights: Array, transpose: bool = False
) -> LinearSystem:
    """Return x = b + diag(`weights`) P x, or its transpose, with the stages of `plan`."""
    return LinearSystem(chain.build_policy_operator(weights), plan.stages, transpose)


def solve_chain(
    chain: MDP, weights: Array, rhs: Array, transposed: bool, accuracy: Array | float = 0.0
) -> Array:
    """Solve x = `rhs` + diag(`weights`) P x, or its transpose. A failure gives NaN.

    The call can be batched, but not differentiated.
    """

    def solve(plan: SolvePlan, chain: MDP, weights: Array, rhs: Array, accuracy: Array) -> Array:
        return solve_linear(build_system(plan, chain, weights, transposed), rhs, accuracy)

    return Planner.from_model(chain).run(partial(map_members, solve), chain, weights, rhs, accuracy)
