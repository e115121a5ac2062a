"""JAXopt's fixed-point solvers, with implicit derivatives."""

import warnings
from functools import partial

import jax.numpy as jnp

from experiments.benchmark.contenders.unrolled import (
    build_soft_backup,
    get_residual_tolerance,
    prepare_gradient,
)

with warnings.catch_warnings(action="ignore"):
    import jaxopt


def list_settings(workload, model):
    return ["iteration, BiCGStab", "iteration, GMRES", "iteration, normal CG", "Anderson, BiCGStab"]


def prepare_call(workload, model, setting):
    forward, backward = setting.split(", ")
    linear_solver = {
        "BiCGStab": jaxopt.linear_solve.solve_bicgstab,
        "GMRES": jaxopt.linear_solve.solve_gmres,
        "normal CG": jaxopt.linear_solve.solve_normal_cg,
    }[backward]
    method = jaxopt.AndersonAcceleration if forward == "Anderson" else jaxopt.FixedPointIteration
    # It stops on the Euclidean norm, which here is up to √S times the largest entry.
    solver = method(
        build_soft_backup(workload, model),
        maxiter=20_000,
        tol=get_residual_tolerance(workload) * len(model.rewards) ** 0.5,
        implicit_diff_solve=partial(linear_solver, tol=1e-7, maxiter=5000),
    )
    return prepare_gradient(
        lambda rewards: solver.run(jnp.zeros(len(rewards)), rewards).params, model
    )
