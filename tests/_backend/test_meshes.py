"""Solvers on a mesh with explicit axes, and inside a caller's `shard_map`, on four devices."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxbellman as jb
from tests import forms
from tests.children import child, finish
from tests.models.test_sharding import (
    DISCOUNT,
    REWARDS,
    TRANSITIONS,
    VALUES,
    assert_close,
    check_traced_rows,
    compute_reward_gradient,
)

# Scaling the rewards scales the values, and changes neither the policy nor the reward gradient.
SCALES = np.arange(1.0, 9)


def compute_values(scale, rewards=REWARDS, form=forms.sparse):
    scaled = jnp.where(rewards > -np.inf, scale * jnp.nan_to_num(rewards, neginf=0), -np.inf)
    return jb.solve(form(TRANSITIONS, scaled), DISCOUNT).values


def shard_scales(mesh):
    return jax.device_put(SCALES, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def check_shard():
    mesh = jax.make_mesh((2, 2), ("x", "y"))

    def sum_values(rewards):
        return jb.solve(jb.shard(forms.sparse(TRANSITIONS, rewards), mesh), DISCOUNT).values.sum()

    sharded = jb.shard(forms.dense(TRANSITIONS, REWARDS), mesh)
    assert_close(jb.solve(sharded, DISCOUNT).values, VALUES)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.grad(sum_values))(REWARDS), compute_reward_gradient())
        functional = jb.shard(forms.functional(TRANSITIONS, REWARDS))
        assert_close(jb.bellman_optimality(functional, VALUES, DISCOUNT), VALUES)
        check_traced_rows()
        assert_close(jb.shard_batch(compute_values)(SCALES[:5]), np.outer(SCALES[:5], VALUES))
    assert_close(jb.shard_batch(jnp.sin, mesh)(shard_scales(mesh)), np.sin(SCALES))


def check_vmap():
    mesh = jax.make_mesh((4,), ("x",))
    for context, form in (nullcontext(), forms.dense), (jax.set_mesh(mesh), forms.sparse):
        with context:
            solve = partial(jax.jvp, partial(compute_values, form=form), tangents=(1.0,))
            compiled = jax.jit(jax.vmap(lambda scale, solve=solve: solve((scale,))))
            values, slopes = compiled(shard_scales(mesh))
        assert_close((values, slopes), (np.outer(SCALES, VALUES), np.tile(VALUES, (8, 1))))
        assert values.addressable_shards[0].data.shape == (2, VALUES.size)


def check_shard_map():
    mesh, spec = jax.make_mesh((4,), ("x",)), PartitionSpec("x")

    def sum_values(rewards, scales):
        solve_batch = jax.vmap(compute_values, (0, None))
        values = jax.shard_map(solve_batch, in_specs=(spec, PartitionSpec()), out_specs=spec)
        return values(scales, rewards).sum()

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.value_and_grad(sum_values))(REWARDS, shard_scales(mesh))
    # The gradient of the shared rewards is the sum over all devices.
    assert_close(actual, (SCALES.sum() * VALUES.sum(), SCALES.sum() * compute_reward_gradient()))


def check_other_solvers():
    """One state has a reward of `scale`, so each of these results is a multiple of it."""

    def solve_all(scale):
        def step(scale, state, action, event):
            return state, 1.0, scale

        mdp = jb.DenseMDP(np.ones((1, 1, 1)), scale[None])
        functional = jb.FunctionalMDP(step, 1, 1, 1, scale, tabulate=False)
        concrete = jb.FunctionalMDP(step, 1, 1, 1, np.ones(()), tabulate=False)
        return [
            jb.evaluate(concrete, [0], 1 - 1 / scale).values[0],
            jb.solve_finite(functional, 3).values[0, 0] / 3,
            jb.solve_average(mdp).gain[0],
            jb.evaluate(mdp.negate_rewards(), np.ones((1, 1)), 0.5).values[0] / -2,
            jb.occupancy(mdp, [0], 1 - 1 / scale, 0).sum(),
            jb.fixed_point(lambda x: scale + x / 2, 0.0).value / 2,
            jb.simulate(mdp, [0], jax.random.key(0), steps=2, initial=0).rewards.mean(),
        ]

    mesh, spec = jax.make_mesh((4,), ("x",)), PartitionSpec("x")
    batched = jax.vmap(solve_all)
    with jax.set_mesh(mesh):
        for function in batched, jax.shard_map(batched, in_specs=spec, out_specs=spec):
            assert_close(jax.jit(function)(shard_scales(mesh)), [SCALES] * 7)


def run_check(name):
    jax.config.update("jax_disable_most_optimizations", True)
    globals()[name]()


@pytest.mark.parametrize("check", [check_shard, check_vmap, check_shard_map, check_other_solvers])
def test_mesh_with_explicit_axes_gives_the_unsharded_results(check):
    with child(run_check, check.__name__, devices=4) as process:
        finish(process)
