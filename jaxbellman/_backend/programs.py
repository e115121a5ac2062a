"""User functions as traced programs, so that compiled code is keyed on what they compute.

`jax.jit` keys its cache on a function's identity. A function that reads a global or an attribute
then gives stale results, and each new lambda compiles again. A `TracedFunction` has neither fault.
"""

import gc
import hashlib
import io
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import (
    Effects,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    new_jaxpr_eqn,
)
from jax.extend.linear_util import wrap_init
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxbellman._backend.meshes import erase_mesh, run_per_device
from jaxbellman._backend.tracing import evaluate_if_concrete

# A custom derivative rule usually calls its own function, so the comparison needs a depth limit.
_MAX_DERIVATIVE_ORDER = 2
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


@dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr whose leading inputs are its constants. Equal programs are one interned object."""

    jaxpr: Jaxpr
    input_tree: PyTreeDef
    output_tree: PyTreeDef

    @cached_property
    def key(self) -> Hashable:
        return _describe_jaxpr(self.jaxpr, 0), self.input_tree, self.output_tree

    def __repr__(self) -> str:
        """A digest of the program, which is the same in every process unless it has callbacks."""
        return f"Program({hashlib.sha256(repr(self.key).encode()).hexdigest()})"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., Program], tuple[object, ...]]:
        return _restore_program, (_pickle(self.jaxpr, 0), self.input_tree, self.output_tree)


_PROGRAMS: WeakValueDictionary[Hashable, Program] = WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A callable pytree: the leaves are the arrays that the function read when it was traced."""

    constants: tuple[Array, ...]
    program: Program = field(metadata={"static": True})

    @run_per_device
    def __call__(self, *arguments: PyTree) -> Any:
        """Evaluate the program on arguments with the structure and shapes of the examples."""
        jaxpr = self.program.jaxpr
        inputs = [*self.constants, *self.program.input_tree.flatten_up_to(arguments)]
        inputs = [
            value if jax.typeof(value).dtype == aval.dtype else jnp.asarray(value, aval.dtype)
            for value, aval in zip(inputs, jaxpr.in_avals, strict=True)
        ]
        outputs = jaxpr_as_fun(jaxpr)(*inputs)
        return self.program.output_tree.unflatten(map(jnp.asarray, outputs))

    @property
    def output_shapes(self) -> Any:
        """The output with a `jax.ShapeDtypeStruct` for each leaf, as `jax.eval_shape` gives it."""
        return self.program.output_tree.unflatten(
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
            for aval in self.program.jaxpr.out_avals
        )


def trace_function(function: Callable[..., Any], *example_arguments: PyTree) -> TracedFunction:
    """Trace `function` now, with the current values of everything that it reads.

    Args:
        function: a traceable function. It may close over arrays and tracers.
        example_arguments: pytrees of arrays or of `jax.ShapeDtypeStruct`.
    """
    # The new lambda has no entry in JAX's tracing cache.
    trace = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)
    closed, output_shapes = trace(*example_arguments)
    trees = jax.tree.structure(example_arguments), jax.tree.structure(output_shapes)
    program = _intern(Program(erase_mesh(closed.with_consts([])), *trees))
    with evaluate_if_concrete():
        # A NumPy array is copied, because its owner may change it in place.
        constants = [
            x if isinstance(x, Array) else jax.device_put(np.array(x)) for x in closed.consts
        ]
    return TracedFunction(tuple(constants), program)


def _intern(program: Program) -> Program:
    return _PROGRAMS.setdefault(program.key, program)


def _describe_jaxpr(jaxpr: Jaxpr, order: int) -> Hashable:
    """A key that is equal for jaxprs that differ only in variable names and source locations."""
    indices: dict[Var, int] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _describe_array(atom.val)
        return atom.aval, indices.setdefault(atom, len(indices))

    inputs = tuple(map(describe_atom, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (
            equation.primitive,
            equation.ctx,
            _describe_parameters(equation, order),
            tuple(map(describe_atom, [*equation.invars, *equation.outvars])),
        )
        for equation in jaxpr.eqns
    )
    constants = tuple(map(_describe_array, jaxpr.consts))
    return constants, inputs, equations, tuple(map(describe_atom, jaxpr.outvars))


def _get_parameters(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters, without the Python closures that a `jaxpr` parameter makes redundant."""
    return equation.params | ({"computation": None} if equation.primitive.name == "reduce" else {})


def _describe_parameters(equation: JaxprEqn, order: int) -> Hashable:
    parameters = _get_parameters(equation)
    if equation.primitive.name in _CUSTOM_DERIVATIVES:
        # The rules are Python closures that are new at every trace: compare what they compute.
        rule = _trace_pullback(equation) if order < _MAX_DERIVATIVE_ORDER else None
        return _describe_value(parameters["call_jaxpr"], order), _describe_value(rule, order + 1)
    return tuple((name, _describe_value(parameters[name], order)) for name in sorted(parameters))


def _trace_pullback(equation: JaxprEqn) -> Jaxpr | str:
    """The reverse derivative of one equation, or the name of the exception that its rule raises."""
    primitive, constant_count = equation.primitive, equation.params["num_consts"]

    def compute_pullback(*inputs: Array) -> object:
        def apply(*arguments: Array) -> list[Array]:
            parameters = primitive.get_bind_params(equation.params)
            outputs = primitive.bind(*inputs[:constant_count], *arguments, **parameters)
            return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)]

        outputs, pullback = jax.vjp(apply, *inputs[constant_count:])
        return outputs, pullback(outputs)

    try:
        return jax.make_jaxpr(compute_pullback)(*(atom.aval for atom in equation.invars))
    except Exception as error:  # A rule is user code, and may raise to forbid differentiation.
        return type(error).__name__


def _describe_value(value: object, order: int) -> Hashable:
    if isinstance(value, Jaxpr):
        return _describe_jaxpr(value, order)
    if isinstance(value, tuple | list):
        return tuple(_describe_value(item, order) for item in value)
    if isinstance(value, float | np.ndarray | Array):
        return _describe_array(value)
    return type(value), value


def _describe_array(value: object) -> Hashable:
    """A digest of every bit, which tells 0.0 from -0.0 and equates NaN with itself."""
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with evaluate_if_concrete():
            return value.dtype, _describe_array(jax.random.key_data(value))
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()


class _JaxprPickler(pickle.Pickler):
    """Pickles primitives by name, and `custom_jvp` rules as the jaxprs that they trace to."""

    order = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Primitive):
            return _find_primitive, (value.name,)
        # JAX's own pickles of its literals and abstract values do not load as equal objects.
        if isinstance(value, np.ndarray):
            return np.asarray(value).__reduce__()
        if isinstance(value, jax.core.ShapedArray):
            return jax.core.ShapedArray, (value.shape, value.dtype, value.weak_type)
        if not isinstance(value, JaxprEqn):
            return NotImplemented
        parameters = _get_parameters(value)
        if value.primitive.name in _CUSTOM_DERIVATIVES:
            if value.primitive.name != "custom_jvp_call" or parameters["symbolic_zeros"]:
                raise pickle.PicklingError(
                    "A function that uses jax.custom_vjp or symbolic zeros cannot be pickled."
                )
            rule, tangent_count = None, len(value.invars) - parameters["num_consts"]
            if self.order <= _MAX_DERIVATIVE_ORDER:
                traced_rule = parameters["jvp_jaxpr_fun"].call_wrapped(*[False] * tangent_count)
                rule = _pickle(traced_rule, self.order + 1)
            parameters["jvp_jaxpr_fun"] = rule
        return _restore_equation, (
            value.invars,
            value.outvars,
            value.primitive,
            parameters,
            value.effects,
        )


def _pickle(value: object, order: int) -> bytes:
    pickler = _JaxprPickler(buffer := io.BytesIO())
    pickler.order = order
    pickler.dump(value)
    return buffer.getvalue()


@cache
def _find_primitive(name: str) -> Primitive:
    # JAX has no registry of primitives.
    return next(x for x in gc.get_objects() if issubclass(type(x), Primitive) and x.name == name)


def _restore_equation(
    inputs: list[Var],
    outputs: list[Var],
    primitive: Primitive,
    parameters: dict[str, Any],
    effects: Effects,
) -> JaxprEqn:
    if primitive.name == "custom_jvp_call":
        rule = parameters["jvp_jaxpr_fun"]

        def get_rule(*_: bool) -> object:
            if rule is None:
                raise NotImplementedError(
                    f"A pickled function keeps {_MAX_DERIVATIVE_ORDER + 1} orders of custom_jvp."
                )
            return pickle.loads(rule)

        debug_info = parameters["call_jaxpr"].debug_info.with_unknown_names()
        parameters["jvp_jaxpr_fun"] = wrap_init(get_rule, debug_info=debug_info)
    return new_jaxpr_eqn(inputs, outputs, primitive, parameters, effects)


def _restore_program(jaxpr: bytes, input_tree: PyTreeDef, output_tree: PyTreeDef) -> Program:
    return _intern(Program(pickle.loads(jaxpr), input_tree, output_tree))
