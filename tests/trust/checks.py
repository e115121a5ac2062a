"""The comparison of a solution with its reference. Each failed check raises `Failure`."""

import numpy as np

import jaxbellman as jb
from tests.trust.reference import Reference

# The documented accuracy of a solve without `tol`, relative to the scale of the values.
ACCURACY = {"float32": 1e-3, "float64": 1e-8}


class Failure(Exception):
    """A failed check, with the arguments (kind, details)."""


def require(condition, kind, details):
    if not condition:
        raise Failure(kind, details)


def is_well_conditioned(dtype, horizon, magnitude):
    """Return whether `dtype` can reach `ACCURACY`, so that a refusal is a failure.

    Eight roundings a step over the effective `horizon` must fit in the accuracy, which holds in
    float32 up to a discount of 0.999. The values' `magnitude` must not underflow or overflow.
    """
    epsilon, tiny, largest = (float(getattr(np.finfo(dtype), x)) for x in ("eps", "tiny", "max"))
    is_in_range = magnitude == 0 or tiny / epsilon**2 < magnitude < largest * epsilon**2
    return is_in_range and 8 * epsilon * horizon <= ACCURACY[dtype]


def check_refusal(reason, is_solvable):
    """Return the outcome "refused", unless the model `is_solvable`."""
    require(not is_solvable, "refusal", reason)
    return "refused"


def _check_elementwise(errors, limits, kind):
    errors, limits = np.broadcast_arrays(np.asarray(errors, float), limits)
    index = np.unravel_index(np.argmax(~(errors <= limits)), errors.shape)
    details = f"error {errors[index]:.3g} > {limits[index]:.3g} at index {[*map(int, index)]}"
    require(errors[index] <= limits[index], kind, details)


def check_solution(program, inputs, solution, derivative):
    """Check a `solution`, or the error of a plain call, and return "converged" or "refused"."""
    with Reference.use_precision(), np.errstate(all="ignore"):
        reference = Reference(program, inputs)
        try:
            expected = reference.solve()
        except OverflowError:
            require(not getattr(solution, "converged", False), "false bound", "V* overflows")
            return "refused"
        return _check_against(program, reference, expected, solution, derivative)


def _check_against(program, reference, expected, solution, derivative):
    horizon, magnitude = reference.compute_effective_horizon(), expected.scales.max()
    # Even if V* is 0, rewards at the limits of the dtype may make a solve fail.
    extent = magnitude or float(abs(reference.rewards).max())
    is_solvable = is_well_conditioned(program.dtype, horizon, extent)
    if isinstance(solution, Exception):
        return check_refusal(f"{type(solution).__name__}: {solution}", is_solvable)

    if not (program.method or reference.is_finite):
        details = f"{solution.iterations} iterations for {expected.step_count} of the reference"
        require(solution.iterations <= 300 + 20 * expected.step_count, "runaway", details)
    if not solution.converged:
        require(np.isnan(solution.values).all(), "unmarked failure", "values are not NaN")
        status = jb.Status(int(solution.status)).name
        return check_refusal(f"{status}, bound {solution.error_bound:.3g}", is_solvable)

    require(np.isfinite(solution.values).all(), "false bound", "values are not finite")
    errors = abs(reference.convert(solution.values) - expected.values)
    reference_error = 4 * reference.epsilon * round(horizon) * abs(expected.values).max()
    details = f"error {float(errors.max()):.3g} > bound {solution.error_bound:.3g}"
    bound = reference.convert(solution.error_bound)
    require(errors.max() <= bound + reference_error, "false bound", details)
    if not is_solvable:
        return "converged"

    # A state that collects nothing has no scale of its own, and gets that of a typical reward.
    rewards = abs(reference.rewards[reference.rewards != 0]).astype(float)
    scales = np.where(
        expected.scales > 0, expected.scales, np.median(rewards) if rewards.size else 0
    )
    limits = (ACCURACY[program.dtype] + 16 * np.finfo(program.dtype).eps * horizon) * scales
    weights = _check_policy(reference, expected, solution, limits)
    _check_elementwise(errors, limits, "inaccurate state")
    if derivative is not None:
        _check_derivative(program, reference, expected, weights, derivative)
    return "converged"


def _check_policy(reference, expected, solution, limits):
    """Check that the policy loses at most `limits`, and return the weights of the derivative."""
    inputs = reference.inputs
    if inputs.policy is not None:
        return expected.weights
    weights = reference.to_weights(solution.policy)
    require(not (weights * ~reference.available).any(), "suboptimal policy", "unavailable action")
    if inputs.temperature is not None:
        q = reference.compute_q_values(expected.values)
        gaps = np.where(reference.available, q, -np.inf).max(1) - (weights * q).sum(1)
        _check_elementwise(gaps, limits, "suboptimal policy")
        return expected.weights
    if (weights != expected.weights).any():
        terminal_values = expected.values[-1] if reference.is_finite else None
        values = reference.evaluate(weights, reference.rewards, terminal_values)
        _check_elementwise(expected.values - values, limits, "suboptimal policy")
    return weights


def _check_derivative(program, reference, expected, weights, derivative):
    inputs = reference.inputs
    exact, magnitudes = (x.astype(float) for x in reference.differentiate(expected.values, weights))
    tolerance = 10 * ACCURACY[program.dtype]
    if inputs.temperature is not None:
        # One rounding of the Q-values changes the softmax by this much.
        tolerance += 4 * np.finfo(program.dtype).eps * expected.scales.max() / inputs.temperature
    limit = float(tolerance) * magnitudes.max()
    if inputs.tangent.probabilities.any() or inputs.tangent.discount.any():
        # These derivatives are linear in the values, so they inherit the error of the values.
        error = ACCURACY[program.dtype] * expected.scales.max()
        limit += error * (reference.compute_effective_horizon() if not magnitudes.any() else 1)
    if program.mode.endswith("reverse"):
        pairs = zip(derivative, inputs.tangent, strict=True)
        derivative = sum(np.vdot(np.float64(a), np.float64(b)) for a, b in pairs)
        cotangent = np.broadcast_to(inputs.cotangent, exact.shape)
        exact, limit = np.vdot(cotangent, exact), limit * float(cotangent.sum())
    _check_elementwise(abs(derivative - exact), limit, "wrong derivative")
