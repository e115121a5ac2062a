"""Selects the solver that a config asks for, and joins the processes that it runs on."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax.numpy as jnp

import jaxbellman as jb
from jaxbellman.cli.config import Config
from jaxbellman.errors import ModelError
from jaxbellman.models.arguments import check_model, check_policy
from jaxbellman.models.base import MDP
from jaxbellman.models.validation import Checks
lazy from jaxbellman.cli.policies import read_policy

type AnySolution = jb.Solution | jb.FiniteSolution | jb.AverageSolution

_SOLVER_NAMES = {"discounted": "solve", "finite": "solve_finite", "average": "solve_average"}


def get_solver(config: Config) -> Callable[..., AnySolution]:
    """Return the criterion's solver. If the config has a policy, the solver evaluates it."""
    solver = getattr(jb, _SOLVER_NAMES[config.criterion])
    if config.policy is None:
        return solver
    get_policy = read_policy(config.policy)

    @wraps(solver)
    def evaluate(mdp: MDP, **options: Any) -> AnySolution:
        mdp = check_model(mdp)
        if config.criterion == "discounted":
            return jb.evaluate(mdp, get_policy(mdp), **options)
        if options.get("temperature") is not None:
            raise ModelError("A policy is evaluated at a temperature only with discounting.")
        policy = check_policy(Checks(mdp.labels), mdp, get_policy(mdp))
        return solver(mdp.restrict(jnp.asarray(policy)), **options)

    return evaluate


def join_processes(config: Config) -> None:
    """Join the other processes, if there are any. This must precede all computation."""
    if config.is_multi_process:
        jb.start_processes(config.coordinator, config.num_processes, config.process_id)
