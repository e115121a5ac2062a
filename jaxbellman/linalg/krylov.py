"""BiCGStab (van der Vorst, 1992), which never returns a larger residual than it was given."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbellman._backend.arrays import compute_inner_products, select_tree
from jaxbellman.linalg.operator import LinearMap


class Approximation(NamedTuple):
    """An approximate solution of A x = b, and the squared norm of its residual."""

    solution: Array
    squared_residual: Array


class _State(NamedTuple):
    current: Approximation
    best: Approximation
    residual: Array
    direction: Array
    image: Array
    rho: Array
    step_length: Array
    step_count: Array


def run_bicgstab(
    matrix: LinearMap,
    precondition: LinearMap,
    start: Array,
    residual: Array,
    squared_tolerance: Array,
    max_steps: int,
) -> Approximation:
    """Return the best iterate of `max_steps` products, with its residual by the recurrence.

    One step is half a textbook iteration, so the preconditioner is compiled once and an exact one
    is applied once. A breakdown gives NaN, which ends the loop.
    """
    # A shadow residual with few non-zeros breaks down on rings and chains, so noise is added.
    hashes = jnp.arange(start.size, dtype=jnp.uint32) ** 2 * jnp.uint32(2654435761)
    noise = hashes.astype(start.dtype) / 2.0**32 - 0.4
    squared_residual = jnp.sum(residual * residual)
    shadow = residual + noise * jnp.sqrt(squared_residual / start.size)

    def step(state: _State) -> _State:
        is_first_half = state.step_count % 2 == 0
        update = precondition(jnp.where(is_first_half, state.direction, state.residual))
        image = matrix(update)
        projection, denominator = compute_inner_products(
            (image, state.residual), (image, jnp.where(is_first_half, shadow, image))
        )
        length = jnp.where(is_first_half, state.rho, projection) / denominator
        residual = state.residual - length * image
        squared, rho = compute_inner_products((residual, residual), (shadow, residual))
        beta = rho / state.rho * state.step_length / length
        direction = residual + beta * (state.direction - length * state.image)
        current = Approximation(state.current.solution + length * update, squared)
        return _State(
            current=current,
            best=select_tree(squared < state.best.squared_residual, current, state.best),
            residual=residual,
            direction=jnp.where(is_first_half, state.direction, direction),
            image=image,
            rho=jnp.where(is_first_half, state.rho, rho),
            step_length=length,
            step_count=state.step_count + 1,
        )

    def should_continue(state: _State) -> Array:
        return (state.current.squared_residual > squared_tolerance) & (state.step_count < max_steps)

    first, rho = Approximation(start, squared_residual), jnp.sum(shadow * residual)
    state = _State(first, first, residual, residual, start, rho, rho, jnp.int32(0))
    return lax.while_loop(should_continue, step, state).best
