"""The platform for which a computation is lowered, and operations that depend on it."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir


class Platform(Enum):
    """A CPU runs serial loops quickly. An accelerator needs wide, parallel operations."""

    CPU = "cpu"
    ACCELERATOR = "accelerator"


def get_default_platform() -> Platform:
    """Return the platform of JAX's default device. Compiled code uses `dispatch_by_platform`."""
    return Platform.CPU if jax.default_backend() == "cpu" else Platform.ACCELERATOR


def dispatch_by_platform[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function(platform, *arguments)` with the platform for which the call is lowered.

    `lax.platform_dependent` alone would trace the function once for each platform. Here only the
    default platform is traced at once, and the other one if the call is lowered for it.
    `function` must not close over traced values, and the call cannot be differentiated.
    """
    default = get_default_platform()
    other = Platform.ACCELERATOR if default is Platform.CPU else Platform.CPU
    leaves, argument_tree = jax.tree.flatten(arguments)
    result_types: Any = None

    def call(platform: Platform, *leaves: Array) -> Result:
        return function(platform, *jax.tree.unflatten(argument_tree, leaves))

    def trace_now(*leaves: Array) -> Result:
        nonlocal result_types
        result = call(default, *leaves)
        result_types = jax.tree.map(jax.typeof, result)
        return result

    def trace_when_lowered(*leaves: Array) -> Result:
        types, result_tree = jax.tree.flatten(result_types)
        results = _deferred_call.bind(
            *leaves, function=lambda *x: jax.tree.leaves(call(other, *x)), types=tuple(types)
        )
        return jax.tree.unflatten(result_tree, results)

    names = ("cpu",) if default is Platform.CPU else ("cuda", "rocm", "tpu")
    branches = dict.fromkeys(names, trace_now)
    return lax.platform_dependent(*leaves, **branches, default=trace_when_lowered)


def _batch_deferred_call(operands: Any, axes: Any, *, function: Any, types: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    types = tuple(unmapped_aval(size, 0, result_type) for result_type in types)
    results = _deferred_call.bind(*operands, function=jax.vmap(function, tuple(axes)), types=types)
    return results, [0] * len(results)


_deferred_call = Primitive("deferred_call")
_deferred_call.multiple_results = True
_deferred_call.def_impl(lambda *operands, function, types: function(*operands))
_deferred_call.def_abstract_eval(lambda *operands, function, types: types)
batching.primitive_batchers[_deferred_call] = _batch_deferred_call
mlir.register_lowering(_deferred_call, mlir.lower_fun(_deferred_call.impl, multiple_results=True))


def matmul(left: Array, right: Array) -> Array:
    """Multiply in full precision. An accelerator's default for float32 keeps only three digits."""
    if left.dtype != jnp.float32:
        return jnp.matmul(left, right)
    # A CPU's default is full precision, and "highest" also fixes the order of the sum: 3× slower.
    highest = partial(jnp.matmul, precision="highest")
    return lax.platform_dependent(
        left, right, cpu=partial(jnp.matmul, precision="default"), default=highest
    )


def prevent_fusion(array: Array) -> Array:
    """Return `array`, which a CPU then computes in a loop of its own.

    XLA may leave a loop with a gather unvectorised, and with it all the arithmetic fused into it.
    """
    return _cpu_barrier.bind(array)


_cpu_barrier = Primitive("cpu_barrier")
_cpu_barrier.def_impl(lambda array: array)
_cpu_barrier.def_abstract_eval(lambda array: array)
ad.deflinear2(_cpu_barrier, lambda cotangent, _: [prevent_fusion(cotangent)])
batching.defvectorized(_cpu_barrier)
mlir.register_lowering(_cpu_barrier, lambda _, array: [array])
mlir.register_lowering(
    _cpu_barrier, mlir.lower_fun(lax.optimization_barrier, multiple_results=False), platform="cpu"
)
