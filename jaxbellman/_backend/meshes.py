"""Wrappers that hide a caller's mesh types from code that uses no collectives.

JAX puts explicit mesh axes, and the varying axes of a `shard_map`, into the type of each array.
Every loop carry, branch and gather would otherwise need its own cast.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Jaxpr, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
lazy from jax._src.core import get_axis_env, remove_explicit_mesh_axis_names

from jaxbellman._backend.devices import RowPartition

_MESH_CASTS = ("pvary", "reshard")


def run_per_device[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function without collectives, so that its body sees no mesh types.

    Explicit mesh axes become automatic ones. Inside a caller's `shard_map`, no argument appears to
    vary over the devices. Elsewhere, and for sharded models, the function is called unchanged.
    Apply it below `jax.jit`, so that it costs nothing after the trace.
    """

    @wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        leaves, tree = jax.tree.flatten((arguments, options))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        types = [jax.typeof(array) for array in arrays.values()]
        varying_axes = frozenset().union(*(t.mat.varying for t in types))
        mesh: Any = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
        if not (varying_axes or mesh) or _contains_partition((arguments, options)):
            return function(*arguments, **options)

        def call_locally(arrays: dict[int, Array]) -> Result:
            arguments, options = jax.tree.unflatten(
                tree, [arrays.get(i, x) for i, x in enumerate(leaves)]
            )
            return function(*arguments, **options)

        if varying_axes:
            hide_axes = partial(_hide_varying_axes, varying_axes)
            results = call_locally(jax.tree.map(hide_axes, arrays))
            return jax.tree.map(partial(_retype.bind, varying_axes=varying_axes), results)
        with jax.sharding.use_abstract_mesh(mesh):
            call_auto = jax.sharding.auto_axes(call_locally, axes=mesh.explicit_axes)
            return call_auto(arrays, out_sharding=PartitionSpec())

    return call


def call_on_batch_shards[Result](function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Call `function`, such that `jax.vmap` divides the members among the context mesh's devices.

    XLA would run a sequential loop over the members on every device. The call cannot be
    differentiated.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.auto_axes or mesh.manual_axes or _contains_partition(arguments):
        return function(*arguments)

    call = custom_vmap(function)

    @call.def_vmap
    def map_shards(batch_size: int, is_batched: list[PyTree], *batch: PyTree) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(batch)
        flags, spec = jax.tree.leaves(is_batched), PartitionSpec(mesh.auto_axes)
        call_batch = jax.vmap(
            lambda *leaves: function(*jax.tree.unflatten(tree, leaves)),
            in_axes=tuple(0 if flag else None for flag in flags),
        )
        if batch_size % mesh.size:
            # An outer `vmap` may still have a divisible size.
            result = call_on_batch_shards(call_batch, *leaves)
        else:
            specs = tuple(spec if flag else PartitionSpec() for flag in flags)
            with remove_explicit_mesh_axis_names(get_axis_env().explicit_mesh_axis_names):
                result = jax.shard_map(call_batch, in_specs=specs, out_specs=spec, check_vma=False)(
                    *leaves
                )
        return result, jax.tree.map(lambda _: True, result)

    return call(*arguments)


def erase_mesh(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with no mesh in any type, so that it can be evaluated on every mesh."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in jaxpr.in_avals)]
    return jaxpr if all(mesh.empty for mesh in meshes) else _retrace_without_mesh(jaxpr)


def _retrace_without_mesh(jaxpr: Jaxpr) -> Jaxpr:
    def erase(parameter: object) -> object:
        if isinstance(parameter, Jaxpr):
            return _retrace_without_mesh(parameter)
        if type(parameter) is tuple:
            return tuple(map(erase, parameter))
        return None if isinstance(parameter, NamedSharding) else parameter

    def evaluate(*inputs: Array) -> list[Array]:
        values = dict(zip(jaxpr.all_invars, (*jaxpr.consts, *inputs), strict=True))

        def read(atom: Var | Literal) -> Array:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            primitive, results = equation.primitive, [*map(read, equation.invars)]
            if primitive.name not in _MESH_CASTS:
                parameters = {name: erase(value) for name, value in equation.params.items()}
                results = primitive.bind(*results, **primitive.get_bind_params(parameters))
            values.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
        return [*map(read, jaxpr.outvars)]

    types = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return jax.make_jaxpr(evaluate)(*types)


def _contains_partition(tree: PyTree) -> bool:
    """Return whether `tree` holds a sharded model, whose methods use collectives."""

    def is_partitioned(node: object) -> bool:
        return isinstance(getattr(node, "partition", None), RowPartition)

    return any(map(is_partitioned, jax.tree.leaves(tree, is_leaf=is_partitioned)))


def _hide_varying_axes(axes: frozenset[str], array: Array) -> Array:
    # The transpose of `pcast` sums the gradient of a shared argument over the devices.
    array = lax.pcast(array, tuple(axes - jax.typeof(array).mat.varying), to="varying")
    return _retype.bind(array, varying_axes=frozenset())


def _transpose_retype(cotangent: Array, operand: Any, varying_axes: frozenset[str]) -> list[Array]:
    return [_retype.bind(cotangent, varying_axes=operand.aval.mat.varying)]


# The identity, with the set of varying mesh axes replaced in its type. JAX has no cast that removes
# an axis without a collective.
_retype = Primitive("retype_varying_axes")
_retype.def_impl(lambda array, varying_axes: array)
_retype.def_abstract_eval(
    lambda aval, varying_axes: aval.update(manual_axis_type=aval.mat.update(varying=varying_axes))
)
ad.deflinear2(_retype, _transpose_retype)
batching.defvectorized(_retype)
mlir.register_lowering(_retype, lambda _, array, varying_axes: [array])
