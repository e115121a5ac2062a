"""Operations on the fields of a model: merging changes, copying, negating and transferring."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import evaluate_if_concrete
from jaxbellman.models.names import check_names
from jaxbellman.models.rounding import cast_floats
from jaxbellman.models.validation import Checks, as_flags

# The fields of a model, or the arguments of its constructor, by name.
type Fields = dict[str, Any]


def merge_changes(checks: Checks, arguments: Fields, changes: Mapping[str, Any]) -> Fields:
    """Apply the arguments of `MDP.replace`, which must be among the model's `arguments`."""
    check_names(changes, arguments.keys(), "argument")
    if "rewards" in changes:
        return arguments | dict(changes)
    # The model does not keep the rewards of masked actions and of terminal states.
    for name, is_enabled in ("mask", True), ("terminal", False):
        if name in changes and arguments[name] is not None and "rewards" in arguments:
            old = arguments[name]
            new = as_flags(changes[name], old.shape, name, default=is_enabled)
            checks.require(
                (new != is_enabled) | (old == is_enabled),
                lambda *index, name=name: (
                    f"The new {name} enables {checks.format_state(*index)}, whose reward the "
                    "model did not keep. Pass rewards as well."
                ),
            )
    return arguments | dict(changes)


def copy_parameters[Tree](parameters: Tree, dtype: np.dtype | None = None) -> Tree:
    """Convert leaves to JAX arrays that share no memory with NumPy's, and floats to `dtype`."""

    def convert(leaf: ArrayLike) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        if is_float and (dtype or isinstance(leaf, np.ndarray | np.generic)):
            target = dtype or jnp.result_type(leaf)
            if target.itemsize >= 4 and not (isinstance(leaf, Array) and leaf.dtype == target):
                return jnp.asarray(cast_floats(leaf, target))
        if type(leaf) is float:  # It stays weakly typed.
            leaf = float(cast_floats(leaf, jnp.result_type(leaf)))
        return leaf if isinstance(leaf, Array) else jnp.array(leaf)

    def convert_eagerly(leaf: ArrayLike) -> Array:
        with evaluate_if_concrete(leaf):
            return convert(leaf)

    return jax.tree.map(convert_eagerly, parameters)


@run_per_device
def negate_available(rewards: Float[ArrayLike, "*N"]) -> Float[Array, "*N"]:
    """Negate finite rewards. -inf stays unavailable, and +inf stays invalid."""
    return jnp.where(jnp.isinf(rewards), rewards, 0 - jnp.asarray(rewards))


def put_on_device[Tree](tree: Tree) -> Tree:
    """Transfer each distinct NumPy leaf once. It stays concrete, also inside a trace."""
    leaves = jax.tree.leaves(tree)
    on_host = {id(leaf): leaf for leaf in leaves if not isinstance(leaf, Array)}
    with evaluate_if_concrete():
        placed = jax.device_put(on_host)
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)
