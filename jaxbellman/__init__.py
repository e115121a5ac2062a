"""Certified, batched and differentiable solvers for finite Markov decision processes."""

lazy from jaxbellman import problems
lazy from jaxbellman._backend.devices import shard_batch
lazy from jaxbellman._backend.processes import start_processes
lazy from jaxbellman.analysis.breakpoints import Breakpoints, discount_breakpoints
lazy from jaxbellman.analysis.simulation import Trajectory, simulate
lazy from jaxbellman.analysis.stationary import stationary_distribution
lazy from jaxbellman.analysis.sweep.result import Sweep
lazy from jaxbellman.analysis.sweep.run import sweep
lazy from jaxbellman.analysis.ties import optimal_actions
lazy from jaxbellman.analysis.visitation import occupancy
lazy from jaxbellman.errors import ConvergenceError, ModelError
lazy from jaxbellman.io.files import load, save
lazy from jaxbellman.io.gymnasium import from_gymnasium
lazy from jaxbellman.io.toolboxes import from_mdptoolbox, from_quantecon
lazy from jaxbellman.learning.estimation import estimate
lazy from jaxbellman.learning.result import Estimate
lazy from jaxbellman.models.arguments import Index, Label
lazy from jaxbellman.models.base import MDP
lazy from jaxbellman.models.dense import DenseMDP
lazy from jaxbellman.models.factored import FactoredMDP
lazy from jaxbellman.models.functional import FunctionalMDP
lazy from jaxbellman.models.listings import from_outcomes, from_pairs
lazy from jaxbellman.models.sharded.constructors import shard, shard_rows
lazy from jaxbellman.models.sparse import SparseMDP
lazy from jaxbellman.operators import (
    action_probabilities,
    bellman_expectation,
    bellman_optimality,
    greedy_policy,
    log_action_probabilities,
    q_values,
)
lazy from jaxbellman.solvers.average.solve import solve_average
lazy from jaxbellman.solvers.finite.solve import solve_finite
lazy from jaxbellman.solvers.fixed_point import FixedPoint, fixed_point, iterates
lazy from jaxbellman.solvers.infinite import evaluate, explain_solve, solve
lazy from jaxbellman.solvers.iterates import IterationRecord, record_iterations
lazy from jaxbellman.solvers.long import solve_long
lazy from jaxbellman.solvers.loop import Method, Update
lazy from jaxbellman.solvers.result import AverageSolution, FiniteSolution, Solution
lazy from jaxbellman.solvers.selection import SolvePlan, Tuning
lazy from jaxbellman.solvers.status import Status

__all__ = [
    "MDP",
    "AverageSolution",
    "Breakpoints",
    "ConvergenceError",
    "DenseMDP",
    "Estimate",
    "FactoredMDP",
    "FiniteSolution",
    "FixedPoint",
    "FunctionalMDP",
    "Index",
    "IterationRecord",
    "Label",
    "Method",
    "ModelError",
    "Solution",
    "SolvePlan",
    "SparseMDP",
    "Status",
    "Sweep",
    "Trajectory",
    "Tuning",
    "Update",
    "action_probabilities",
    "bellman_expectation",
    "bellman_optimality",
    "discount_breakpoints",
    "estimate",
    "evaluate",
    "explain_solve",
    "fixed_point",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_outcomes",
    "from_pairs",
    "from_quantecon",
    "greedy_policy",
    "iterates",
    "load",
    "log_action_probabilities",
    "occupancy",
    "optimal_actions",
    "problems",
    "q_values",
    "record_iterations",
    "save",
    "shard",
    "shard_batch",
    "shard_rows",
    "simulate",
    "solve",
    "solve_average",
    "solve_finite",
    "solve_long",
    "start_processes",
    "stationary_distribution",
    "sweep",
]
