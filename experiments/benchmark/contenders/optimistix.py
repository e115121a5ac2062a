"""Optimistix's fixed-point iteration, with implicit derivatives."""

import jax.numpy as jnp
import lineax
import optimistix

from experiments.benchmark.contenders.unrolled import (
    build_soft_backup,
    get_residual_tolerance,
    prepare_gradient,
)


def list_settings(workload, model):
    return ["iteration, BiCGStab", "iteration, LU"]


def prepare_call(workload, model, setting):
    linear_solver = lineax.LU() if "LU" in setting else lineax.BiCGStab(1e-7, 1e-9, max_steps=5000)
    solver = optimistix.FixedPointIteration(0, get_residual_tolerance(workload))
    options = {"max_steps": 20_000, "adjoint": optimistix.ImplicitAdjoint(linear_solver)}
    backup = build_soft_backup(workload, model)

    def solve(rewards):
        initial_values = jnp.zeros(len(rewards))
        return optimistix.fixed_point(backup, solver, initial_values, rewards, **options).value

    return prepare_gradient(solve, model)
