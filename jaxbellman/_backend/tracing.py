"""Distinguishing traced arrays from concrete ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.core import trace_state_clean
from jax.sharding import AbstractMesh
lazy from jax._src.mesh import device_context, empty_concrete_mesh


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def get_array_namespace(*arrays: Any) -> Any:
    """NumPy for concrete arrays, which needs no compilation, and `jax.numpy` for traced ones."""
    return jnp if is_traced(*arrays) else np


def get_concrete_values(tree: Any) -> Any:
    """The values of the arrays, which `grad` alone does not hide, or None under other traces."""
    if is_traced(tree):
        tree = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, tree)
    return None if is_traced(tree) else tree


@contextmanager
def evaluate_if_concrete(*trees: Any) -> Iterator[None]:
    """Unless a leaf of `trees` is traced, compute eagerly in this context, also inside a trace."""
    if is_traced(trees):
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        if jax.sharding.get_abstract_mesh().manual_axes:
            # Nothing can execute on the mesh of an enclosing `shard_map`, so leave it.
            stack.enter_context(jax.sharding.use_abstract_mesh(AbstractMesh((), ())))
            stack.callback(device_context.set_local, device_context.swap_local(empty_concrete_mesh))
        yield


def is_eager() -> bool:
    """Return whether no transformation is active, so that results can be read in Python."""
    return trace_state_clean()


def get_device_scalars(*numbers: Any) -> tuple[Any, ...]:
    """Return Python numbers as cached device arrays, which saves their transfer at each call."""
    if not {bool, int, float}.issuperset(map(type, numbers)):
        return numbers
    return _put_scalars(jax.config.jax_enable_x64, jax.config.jax_default_device, *numbers)


@lru_cache(maxsize=64, typed=True)
def _put_scalars(use_x64: bool, device: object, *numbers: float) -> tuple[jax.Array, ...]:
    return jax.device_put(numbers)
