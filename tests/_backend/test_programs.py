"""Traced functions are equal exactly when they compute the same."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbellman as jb
from jaxbellman._backend.programs import trace_function

EXAMPLE = np.float32(1)


def get_structure(function):
    return jax.tree.structure(trace_function(function, EXAMPLE))


def scale_in_branch(factor):
    return lambda x: lax.cond(x > 0, lambda: x * factor, lambda: x)


def scale_in_jit(factor):
    table = np.full(3, factor, np.float32)
    return jax.jit(lambda x: jnp.sum(x * table))


def scale_in_reduction(factor):
    return lambda x: lax.reduce(x[None], np.float32(0), lambda a, b: a + factor * b, (0,))


def scale_tangent(factor):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (identity(*primals), factor * tangents[0]))
    return identity


def scale_cotangent(factor):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (identity(x), None), lambda _, cotangent: (factor * cotangent,))
    return identity


@pytest.mark.parametrize(
    "build",
    [
        lambda c: lambda x: c * x,
        scale_in_branch,
        scale_in_jit,
        scale_in_reduction,
        scale_tangent,
        scale_cotangent,
    ],
)
def test_programs_are_equal_only_for_equal_numbers(build):
    structure = get_structure(build(1.0))
    assert structure == get_structure(build(1.0))
    assert structure != get_structure(build(1.0 + 2.0**-23))


def test_each_trace_reads_current_values():
    prices, settings = np.array([1, 2], np.float32), {"tax": 1.0}

    def compute_cost(x):
        return jnp.sum(x * prices) + settings["tax"]

    before = trace_function(compute_cost, EXAMPLE)
    prices[0], settings["tax"] = 5, 3.0
    assert (before(2), trace_function(compute_cost, EXAMPLE)(2)) == (7, 17)


def test_array_constants_are_arguments_of_one_compiled_program():
    apply = jax.jit(chex.assert_max_traces(lambda function, x: function(x), n=1))
    for value in (1, 2):
        table = np.full(2, value, np.float32)
        traced = trace_function(lambda x, table=table: jax.nn.relu(x * table), EXAMPLE)
        chex.assert_trees_all_equal(np.asarray(apply(copy.deepcopy(traced), EXAMPLE)), table)


def test_closed_over_tracers_are_differentiable():
    assert jax.grad(lambda c: trace_function(lambda x: c * c * x, EXAMPLE)(2))(EXAMPLE) == 4


def test_static_part_releases_function_and_data():
    table = jnp.arange(3, dtype=jnp.float32)

    def scale(x, table=table):
        return {"scaled": x * table}

    references = weakref.ref(scale), weakref.ref(table)
    traced = trace_function(scale, EXAMPLE)
    assert traced.output_shapes == {"scaled": jax.ShapeDtypeStruct((3,), np.float32)}
    structure = jax.tree.structure(traced)
    del scale, table, traced
    gc.collect()
    assert structure.num_leaves == 1
    assert [reference() for reference in references] == [None, None]


def build_softplus_sum():
    table = np.float32([1, 2, 3])

    def compute(x):
        total = lax.fori_loop(0, 3, lambda i, total: total + jnp.asarray(table)[i], x * 0)
        return {"y": jnp.where(x > 0, total * jax.nn.softplus(x), jnp.clip(x, -1, 0).sum())}

    return trace_function(compute, EXAMPLE)


def test_pickled_function_runs_and_differentiates_in_another_process():
    script = (
        "import pickle, sys, jax, numpy; jax.config.update('jax_enable_x64', True);"
        "f, digest = pickle.load(sys.stdin.buffer); g = lambda x: f(x)['y']; x = numpy.float32(1);"
        "from tests._backend.test_programs import build_softplus_sum as build;"
        "print(g(x), jax.hessian(g)(x), int(repr(build().program) == digest))"
    )
    traced = build_softplus_sum()
    data = pickle.dumps((traced, repr(traced.program)))
    output = subprocess.check_output([sys.executable, "-c", script], input=data, timeout=120)
    expected = 6 * np.log1p(np.e), 6 * np.e / (1 + np.e) ** 2, 1
    np.testing.assert_allclose(np.array(output.split(), float), expected, rtol=1e-5)


def test_model_constructors_trace_to_equal_programs():
    for build in (lambda x: jb.problems.grid_world(slip=x), lambda x: jb.problems.forest(fire=x)):
        assert get_structure(build) == get_structure(build)
