"""A warm start for models with a goal, on an accelerator: blocks of plain backups.

There a backup takes microseconds, and a Newton step, which propagates the goal's value little
further, takes a thousand times as long. A block has a fixed length, so it waits for no test.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbellman.operators import compute_backup
from jaxbellman.solvers.execution import map_members
from jaxbellman.solvers.problem import Problem
from jaxbellman.solvers.selection import SolvePlan
from jaxbellman.solvers.warm_starts.sweepable import SweepInputs

_BLOCK_LENGTH = 32
# Once values have had time to cross the model, blocks follow while the change falls by this ratio.
_MAX_CHANGE_RATIO = 0.8


class _State(NamedTuple):
    values: Array
    sweep_count: Array
    total_change: Array
    should_continue: Array


def run_jacobi(problem: Problem) -> Array:
    """Run blocks of backups until the change falls too slowly, and return the values."""
    return map_members(_run_blocks, problem.plan, problem)


def _run_blocks(plan: SolvePlan, problem: Problem) -> Array:
    inputs = SweepInputs.from_problem(problem)

    def sweep(_: Array, values: Array) -> Array:
        backup = compute_backup(problem.mdp, values, problem.discount, problem.temperature)[0]
        return values + inputs.gains * (backup - values)

    def run_block(state: _State) -> _State:
        values = lax.fori_loop(0, _BLOCK_LENGTH, sweep, state.values, unroll=4)
        change, count = jnp.abs(values - state.values), state.sweep_count + _BLOCK_LENGTH
        is_fast = jnp.sum(change) < _MAX_CHANGE_RATIO * state.total_change
        is_useful = (count < 4 * inputs.model.graph.sweep_depth) | is_fast
        is_changing = jnp.max(change) > inputs.min_change
        return _State(values, count, jnp.sum(change), is_useful & is_changing)

    start = _State(inputs.start, jnp.int32(0), jnp.full_like(problem.tol, jnp.inf), jnp.array(True))
    return lax.while_loop(lambda state: state.should_continue, run_block, start).values
