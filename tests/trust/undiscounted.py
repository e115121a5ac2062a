"""Plain calls that need graph analysis: total reward, reach probabilities and average reward."""

import jax
import numpy as np

import jaxbellman as jb
from tests import references_undiscounted as exact
from tests.trust.checks import ACCURACY, check_refusal, is_well_conditioned, require
from tests.trust.generators import generate_successors


def _generate_small_model(program, rng):
    kind, scale = rng.choice(exact.REWARD_KINDS), 2.0 ** rng.integers(-40, 41)
    model = exact.generate_model(rng, kind, *program.shape[:2], scale, rng.choice([0, 0.3]))
    return model, rng.integers(8, size=model[1].shape).astype(float)


def _differentiate(program, model, direction, solve, field):
    """Return the solution and the JVP of its `field` in the rewards."""
    transitions, rewards, direction = (x.astype(program.dtype) for x in (*model[:2], direction))

    def compute_field(rewards):
        solution = solve(jb.DenseMDP(transitions, rewards, terminal=model[2]))
        return getattr(solution, field), solution

    with jax.enable_x64(program.dtype == "float64"):
        _, derivative, solution = jax.jvp(compute_field, (rewards,), (direction,), has_aux=True)
    return jax.device_get((solution, derivative))


def _is_solvable(program, model):
    """Take the largest norm of any policy's fundamental matrix as the effective horizon."""
    transitions, _, terminal = model
    identity, horizon = np.eye(len(terminal)), 1
    for policy in exact.enumerate_policies(model):
        chain = np.where(terminal[:, None], identity, transitions[np.arange(len(policy)), policy])
        limit = np.linalg.matrix_power((identity + chain) / 2, 2**24)
        horizon = max(horizon, np.linalg.norm(np.linalg.inv(identity - chain + limit), np.inf))
    return is_well_conditioned(program.dtype, horizon, 1)


def _check_bound(values, expected, bound):
    require(np.isfinite(values).all(), "false bound", "values are not finite")
    error = exact.compute_max_error(values, expected)
    require(error <= float(bound), "false bound", f"error {float(error):.3g} > bound {bound:.3g}")


def _check_derivative(program, derivative, expected):
    error = abs(derivative - expected.astype(float)).max(initial=0)
    limit = 10 * ACCURACY[program.dtype] * abs(expected).max(initial=1)
    require(error <= limit, "wrong derivative", f"error {error:.3g} > {limit:.3g}")


def check_total_reward(program, rng):
    model, direction = _generate_small_model(program, rng)
    totals = np.array(
        [exact.compute_policy_total(model, p) for p in exact.enumerate_policies(model)]
    )
    is_defined = (totals.astype(float) < np.inf).all()
    try:
        solution, derivative = _differentiate(
            program, model, direction, lambda mdp: jb.solve(mdp, 1.0), "values"
        )
        if not solution.converged:
            raise jb.ConvergenceError(jb.Status(int(solution.status)).name)
    except (jb.ModelError, jb.ConvergenceError) as error:
        has_finite_value = np.isfinite(totals.astype(float)).any()
        return check_refusal(
            error, is_defined and has_finite_value and _is_solvable(program, model)
        )
    require(is_defined, "false bound", "a value is infinite or undefined")

    expected = totals.max(axis=0)
    finite = expected > -np.inf
    require((solution.values[~finite] == -np.inf).all(), "false bound", "a value is -inf")
    if finite.any():
        _check_bound(solution.values[finite], expected[finite], solution.error_bound)
    is_optimal = (exact.compute_policy_total(model, solution.policy) == expected)[finite].all()
    require(is_optimal, "suboptimal policy", f"policy {solution.policy}")
    slopes = exact.compute_policy_total((model[0], direction, model[2]), solution.policy)
    # A state from which the policy never terminates has no finite derivative to compare with.
    finite &= np.isfinite(slopes.astype(float))
    _check_derivative(program, derivative[finite], slopes[finite])
    return "converged"


def check_average_reward(program, rng):
    model, direction = _generate_small_model(program, rng)
    try:
        solution, derivative = _differentiate(program, model, direction, jb.solve_average, "gain")
        if not solution.converged:
            raise jb.ConvergenceError(jb.Status(int(solution.status)).name)
    except (jb.ModelError, jb.ConvergenceError) as error:
        return check_refusal(error, _is_solvable(program, model))
    expected = exact.compute_optimal_gain(model)
    _check_bound(solution.gain, expected, solution.error_bound)
    is_optimal = (exact.compute_gain_and_bias(model, solution.policy)[0] == expected).all()
    require(is_optimal, "suboptimal policy", f"policy {solution.policy}")
    slopes, _ = exact.compute_gain_and_bias((model[0], direction, model[2]), solution.policy)
    _check_derivative(program, derivative, slopes)
    return "converged"


def _compute_reach_probabilities(chain, goal, terminal):
    """Eliminate states one at a time, with no subtraction, so that no horizon is too long."""
    state_count = len(chain)
    # The two extra columns hold the probabilities of success and of failure.
    rows = np.column_stack([chain * ~terminal[:, None], goal, terminal & ~goal]).astype(
        np.longdouble
    )
    for state, row in enumerate(rows):
        row[state] = 0
        row[-1] += not row.any()
        row /= row.sum()
        predecessors = state + 1 + np.flatnonzero(rows[state + 1 :, state])
        rows[predecessors] += rows[predecessors, state, None] * row
        rows[predecessors, state] = 0
    values = np.append(np.zeros(state_count, np.longdouble), [1, 0])
    for state in reversed(range(state_count)):
        values[state] = rows[state] @ values
    return values[:state_count]


def check_reachability(program, rng):
    """Check a slippery grid with holes, by policy iteration from the returned policy."""
    state_count = program.shape[0]
    states, successors = np.arange(state_count), generate_successors(rng, "grid", program.shape)
    slip = rng.choice([1 / 16, 1 / 8, 1 / 4])
    probabilities = np.broadcast_to([1 - 2 * slip, slip, slip], program.shape)
    goal = states == rng.integers(state_count)
    terminal = goal | (rng.random(state_count) < rng.choice([0.03, 0.1, 0.2]))
    try:
        with jax.enable_x64(True):
            mdp = jb.SparseMDP(successors, probabilities, goal.astype(float), terminal=terminal)
            solution = jax.device_get(jb.solve(mdp, 1.0))
    except (jb.ModelError, jb.ConvergenceError) as error:
        return check_refusal(error, True)
    require(solution.iterations <= 4 * state_count, "runaway", f"{solution.iterations} iterations")

    policy, history, resolution = solution.policy, [], 1000 * np.finfo(np.longdouble).eps
    for _ in range(20):
        chain = np.zeros((state_count, state_count))
        np.add.at(chain, (states[:, None], successors[states, policy]), probabilities[0, 0])
        history.append(values := _compute_reach_probabilities(chain, goal, terminal))
        q = (probabilities * values[successors]).sum(-1)
        improvable = ~terminal & (q.max(1) > values + resolution)
        if not improvable.any():
            break
        policy = np.where(improvable, q.argmax(1), policy)
    error, loss = abs(solution.values - values).max(), (values - history[0]).max()
    details = f"error {error:.3g} > bound {solution.error_bound:.3g}"
    require(error <= solution.error_bound + resolution, "false bound", details)
    require(loss <= 2 * ACCURACY[program.dtype], "suboptimal policy", f"loss {loss:.3g}")
    return "converged"


CHECKS = {
    "total": check_total_reward,
    "average": check_average_reward,
    "reachability": check_reachability,
}
