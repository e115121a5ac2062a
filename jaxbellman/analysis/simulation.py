"""`simulate`: episodes of a policy, sampled in compiled code."""

from functools import partial
from typing import NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxbellman._backend.memory import check_memory
from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import is_traced
from jaxbellman.analysis.arguments import InitialLike, check_initial, create_checks
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import (
    Discount,
    PolicyLike,
    check_count,
    check_policy,
    check_solution,
)
from jaxbellman.models.base import MDP
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.validation import Checks
from jaxbellman.solvers.finite.periods import (
    ModelsLike,
    Periods,
    check_periods,
    check_same_periods,
    raise_for_invalid_period,
)
from jaxbellman.solvers.result import FiniteSolution


class Trajectory(NamedTuple):
    """The result of `simulate`. With `episodes`, every field has that as a leading axis.

    Attributes:
        states: (steps + 1,) indices of states. After the end, the terminal state repeats.
        actions: (steps,) indices of actions, and -1 after the end.
        rewards: (steps,) rewards of the sampled outcomes, and 0 after the end.
        length: the number of actions taken.
        terminated: whether a terminal state was reached.
        terminal_value: that state's value, or else 0. An episode that lasts the whole horizon of a
            `FiniteSolution` gets that solution's terminal value.
    """

    states: Int[Array, "*episodes steps+1"]
    actions: Int[Array, "*episodes steps"]
    rewards: Float[Array, "*episodes steps"]
    length: Int[Array, "*episodes"]
    terminated: Bool[Array, "*episodes"]
    terminal_value: Float[Array, "*episodes"]

    def returns(self, discount: Discount = 1.0) -> Float[Array, "*episodes"]:
        """Return each episode's discounted reward, terminal value included.

        Args:
            discount: a scalar or (S,) discount.
        """
        discount = jnp.asarray(discount, self.rewards.dtype)
        factors = discount[self.states[..., :-1]] if discount.ndim else discount
        factors = jnp.where(self.actions >= 0, factors, 1)
        weights = jnp.cumulative_prod(factors, axis=-1, include_initial=True)
        rewards = jnp.concatenate([self.rewards, self.terminal_value[..., None]], axis=-1)
        return jnp.sum(weights * rewards, axis=-1)


jax.export.register_namedtuple_serialization(Trajectory, serialized_name="jaxbellman.Trajectory")


def simulate(
    mdp: ModelsLike,
    policy: PolicyLike,
    key: PRNGKeyArray,
    steps: int,
    initial: InitialLike = None,
    *,
    episodes: int | None = None,
) -> Trajectory:
    """Follow a policy until a terminal state, or for `steps` steps. No table is built.

    Args:
        mdp: a model, or one for each period in any form that `solve_finite` takes.
        policy: (S,) actions, (S, A) probabilities or any solution. A `FiniteSolution` is followed
            from period 0, and a solution at a temperature stands for its softmax policy.
        key: a key from `jax.random.key`.
        steps: the largest number of actions in an episode.
        initial: a state, or (S,) probabilities. By default all states are equally likely.
        episodes: how many independent episodes to sample, along a new leading axis.

    Returns:
        The states, actions and rewards of each episode.

    Raises:
        ModelError: for invalid input. Under `jit` or `vmap` that gives states -1 and rewards NaN.

    Example:
        >>> forest, key = jb.problems.forest(), jax.random.key(0)
        >>> episodes = jb.simulate(forest, [0, 0, 0], key, steps=5, episodes=8)
        >>> episodes.returns(0.9).shape
        (8,)
    """
    steps = check_count(steps, "steps")
    episodes = None if episodes is None else check_count(episodes, "episodes")
    if not isinstance(key, jax.Array) or jax.random.key_data(key).ndim != 1:
        raise ModelError("key must be one key from jax.random.key. For a batch, pass episodes.")
    first, periods = check_periods(mdp, steps)
    if periods.count is not None and periods.count < steps:
        raise ModelError(
            f"There are {periods.count} models for {steps} steps. Give one model, or one for each "
            "period. To simulate a batch of models, use jax.vmap."
        )
    checks = create_checks(first)
    if isinstance(policy, FiniteSolution):
        plan = _check_finite_solution(checks, first, periods, policy, steps)
    else:
        plan = _Plan(check_policy(checks, first, policy), None, None)
    initial = check_initial(checks, first, initial)
    step_count = (episodes or 1) * (steps + 1)
    check_memory(
        step_count * (8 + 3 * first.dtype.itemsize),
        f"A record of {step_count:,} steps",
        "Reduce steps or episodes.",
    )
    run = _simulate_compiled if periods.is_traceable else _simulate
    trajectory, valid_periods = run(steps, episodes, periods, plan, initial, key, checks.valid)
    if not is_traced(valid_periods) and not np.all(valid_periods):
        raise_for_invalid_period(mdp, first, steps)
        raise ModelError(
            f"In period {np.argmin(valid_periods)}, the model is invalid or the policy uses an "
            "unavailable action."
        )
    return trajectory


class _Plan(NamedTuple):
    """One policy for all periods or a policy for each, and the values at the horizon if reached."""

    stationary_policy: Array | np.ndarray | None
    period_policies: Array | np.ndarray | None
    horizon_values: Array | None


def _check_finite_solution(
    checks: Checks, first: MDP, periods: Periods, solution: FiniteSolution, steps: int
) -> _Plan:
    policies = check_solution(checks, first, solution)
    if solution.horizon < steps:
        raise ModelError(f"steps is {steps}, but the solution has only {solution.horizon} periods.")
    if steps:
        check_same_periods(periods, solution.horizon, solution.time_varying)
    return _Plan(None, policies[:steps], solution.values[-1] if steps == solution.horizon else None)


class _EpisodeState(NamedTuple):
    state: Int[Array, " episodes"]
    terminated: Bool[Array, " episodes"]
    terminal_value: Float[Array, " episodes"]
    key: PRNGKeyArray


class _StepRecord(NamedTuple):
    state: Int[Array, "*steps episodes"]
    action: Int[Array, "*steps episodes"]
    reward: Float[Array, "*steps episodes"]
    is_valid: Bool[Array, "*steps"]


def _simulate(
    steps: int,
    episodes: int | None,
    periods: Periods,
    plan: _Plan,
    initial: Array | np.ndarray,
    key: PRNGKeyArray,
    is_valid: Array | bool,
) -> tuple[Trajectory, Bool[Array, " steps"]]:
    count = 1 if episodes is None else episodes
    key, initial_key = jax.random.split(key)
    states = jax.vmap(partial(sample_index, jnp.asarray(initial)))(
        jax.random.split(initial_key, count)
    )
    start = _EpisodeState(states, jnp.zeros(count, bool), jnp.zeros(count, initial.dtype), key)
    if periods.time_varying:
        step = partial(_sample_period, plan.stationary_policy)
    else:
        # A sampler may index the whole model, which is then done once, outside the loop.
        step = partial(_sample_step, periods.get_model(0).build_sampler(), plan.stationary_policy)
    end, records = periods.scan(step, start, plan.period_policies, steps)

    # A function of the period need not be defined beyond `steps`.
    last = periods.get_model(steps if steps < (periods.count or 0) else max(steps - 1, 0))
    is_terminal = last.terminal[end.state]
    if plan.horizon_values is None:
        rewards = last.restrict(jnp.zeros(last.num_states, jnp.int32)).rewards[:, 0]
        final_values = jnp.where(is_terminal, rewards[end.state], 0)
    else:
        final_values = jnp.asarray(plan.horizon_values, last.dtype)[end.state]
    trajectory = Trajectory(
        states=jnp.concatenate([records.state, end.state[None]]).T,
        actions=records.action.T,
        rewards=records.reward.T,
        length=jnp.count_nonzero(records.action >= 0, axis=0).astype(jnp.int32),
        terminated=end.terminated | is_terminal,
        terminal_value=jnp.where(end.terminated, end.terminal_value, final_values),
    )
    failure = Trajectory._make((-1, -1, jnp.nan, 0, False, jnp.nan))
    trajectory = jax.tree.map(
        partial(jnp.where, is_valid & records.is_valid.all()), trajectory, failure
    )
    if episodes is None:
        trajectory = jax.tree.map(lambda field: field[0], trajectory)
    return trajectory, records.is_valid


_simulate_compiled = jax.jit(run_per_device(_simulate), static_argnums=(0, 1))


@jax.jit
def _sample_period(
    stationary_policy: Array | None, mdp: MDP, episodes: _EpisodeState, period_policy: Array | None
) -> tuple[_EpisodeState, _StepRecord]:
    return _sample_step(mdp.build_sampler(), stationary_policy, mdp, episodes, period_policy)


def _sample_step(
    sample: Sampler,
    stationary_policy: Array | np.ndarray | None,
    mdp: MDP,
    episodes: _EpisodeState,
    period_policy: Array | None,
) -> tuple[_EpisodeState, _StepRecord]:
    """Advance every episode by one period."""
    states, count = episodes.state, episodes.state.size
    key, action_key, outcome_key = jax.random.split(episodes.key, 3)
    actions = jnp.asarray(stationary_policy if period_policy is None else period_policy)[states]
    if actions.ndim == 2:
        actions = jax.vmap(sample_index)(
            lax.stop_gradient(actions), jax.random.split(action_key, count)
        )
    terminated = episodes.terminated | mdp.terminal[states]
    # At a terminal state, the reward of action 0 is the state's value.
    actions = jnp.where(terminated, 0, actions).astype(jnp.int32)
    successors, rewards = jax.vmap(sample)(states, actions, jax.random.split(outcome_key, count))
    is_available = terminated | ((actions < mdp.num_actions) & (rewards > -jnp.inf))
    record = _StepRecord(
        states,
        jnp.where(terminated, -1, actions),
        jnp.where(terminated, 0, rewards),
        is_available.all() & mdp.is_valid,
    )
    terminal_value = jnp.where(terminated & ~episodes.terminated, rewards, episodes.terminal_value)
    successors = jnp.where(terminated, states, successors)
    return _EpisodeState(successors, terminated, terminal_value, key), record
