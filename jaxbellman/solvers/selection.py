"""The only module that selects how a model is solved. It holds every threshold for that."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np

from jaxbellman._backend.kernels import MAX_KERNEL_COLUMNS, MAX_KERNEL_REDUCTION
from jaxbellman._backend.platform import Platform
from jaxbellman.linalg.preconditioners.constant_mode import ConstantMode
from jaxbellman.linalg.preconditioners.direct import DenseLU, GaussJordan, PointerDoubling
from jaxbellman.linalg.preconditioners.two_level import TwoLevel
from jaxbellman.linalg.solve import Stage
from jaxbellman.models.structure import Layout, ModelStructure


class GraphFacts(NamedTuple):
    """What is known of a concrete `GraphSummary`. A traced one compiles every alternative."""

    has_goal: bool
    is_shallow: bool
    bandwidth_index: int


class ProblemStructure(NamedTuple):
    """All that is known of a problem before it is compiled.

    Attributes:
        is_soft: whether there is a temperature, so that policies are stochastic.
        may_be_undiscounted: false if every discount is known to be below 1.
        may_terminate: false if the model is known to have no terminal state.
        has_tolerance: true if a traced solve is known to have a `tol`.
        method_name: None for the default method, and "custom" for a user's.
        is_inner: whether this is an inner solve, whose result another certificate checks.
        attempt: None under a trace. An eager solve makes attempt 0 with the stages that most
            problems need, and continues with attempt 1 only if those are insufficient.
    """

    model: ModelStructure
    graph: GraphFacts | None = None
    is_soft: bool = False
    may_be_undiscounted: bool = True
    may_terminate: bool = True
    has_tolerance: bool = False
    method_name: str | None = None
    is_inner: bool = False
    attempt: int | None = None

    @property
    def policy_width(self) -> int:
        """The number of entries that a product with a policy's matrix reads for one state."""
        is_mixed = self.is_soft and self.model.layout is not Layout.DENSE
        return self.model.row_width * (self.model.num_actions if is_mixed else 1)


class Batching(NamedTuple):
    """The number of members under `jax.vmap`."""

    size: int = 1


class WarmStart(Enum):
    NONE = "none"
    REWARDS = "the best rewards"
    DENSE_SWEEPS = "sweeps of the whole table"
    SHORTLIST = "sweeps of the most promising pairs"
    GAUSS_SEIDEL = "Gauss-Seidel sweeps, nearest to a goal first"
    JACOBI = "fixed blocks of backups"


type StageSelection = tuple[tuple[Stage, ...], str]
type PreconditionerRule = Callable[[ProblemStructure, Platform, Tuning], StageSelection | None]


@dataclass(frozen=True)
class Tuning:
    """The thresholds of `select_plan`. They affect speed, and never the validity of a result.

    Attributes:
        platform: replaces the platform for which the solve is lowered.
        preconditioner_rules: tried in order before the built-in ones. A rule takes the structure,
            the platform and the tuning, and returns `(stages, reason)` or None.
        max_kernel_states: the most states for which the whole loop is one CPU kernel.
        min_specialised_states: from here on, only the stages that a concrete graph needs are
            compiled, so another graph of the same size may compile again.
        min_large_dense_states: from here on, products are cheap beside a factorisation.
        min_long_axis, min_very_long_axis: lattice axes that need a coarse level, unless the
            actions can cross them in a few jumps; and those that always need one.
        lattice_krylov_steps: the steps before that coarse level, which doubles a step's cost.
        max_boxes, max_accelerator_aggregates: the sizes of dense coarse matrices.
        smoothing_entries: the entries a row that the sweeps of one preconditioner step read.
        max_lane_entries: the most entries a state at which SIMD lanes were faster.
        max_block_entries: the model entries that an accelerator solves side by side.
        stretch_entries: about the entries read before an eager solve first returns to Python.
        max_table_entries: the most entries at which exporting a model to the host solvers, for a
            discount of 1 or the average reward, costs less than a few compiled iterations.
        min_trial_states: from here on, the host's factorisations cost more than compiling does.
        trial_iterations: the iterations of a compiled solve that a host solver may continue.
        average_trial_iterations: the same for the average reward, where `trial_iterations` limits
            only the iterations without progress.
    """

    platform: Platform | str | None = None
    preconditioner_rules: tuple[PreconditionerRule, ...] = ()
    max_kernel_states: int = MAX_KERNEL_COLUMNS
    min_specialised_states: int = MAX_KERNEL_COLUMNS + 1
    min_large_dense_states: int = 200
    min_long_axis: int = 100
    min_very_long_axis: int = 1000
    krylov_steps: int = 400
    two_level_krylov_steps: int = 200
    lattice_krylov_steps: int = 40
    max_boxes: int = 256
    max_accelerator_aggregates: int = 1024
    smoothing_entries: int = 40
    min_smoothing_sweeps: int = 5
    lane_count: int = 8
    max_lane_entries: int = 24
    max_block_entries: int = 2**26
    stretch_entries: int = 2**32
    stretch_seconds: float = 1.0
    max_table_entries: int = 2**22
    min_trial_states: int = 20_000
    trial_iterations: int = 64
    average_trial_iterations: int = 1024


@jax.tree_util.register_static
@dataclass(frozen=True)
class SolvePlan:
    """The stages of a solve. A plan is static, so only its own stages are compiled.

    Attributes:
        stages: what follows plain sweeps in a policy's linear solve.
        is_single_kernel: whether the whole loop is one native CPU function.
        has_compensated_backup: whether the loop can switch to a backup with fewer roundings.
        has_local_accuracy: whether the loop goes on until each state is accurate on its own scale.
        has_proof: whether the search can prove a bound without the discount, by a second solve.
        is_partial: whether stages were deferred, which the loop asks for by stopping.
        lane_count: the members of a batch that share the SIMD lanes of the warm start.
        block_size: the members of a batch that are solved side by side.
        stretch_length: the iterations before an eager solve first returns to Python.
        has_cheap_table: whether a concrete model is small enough to go to the host solvers early.
        has_costly_factors: whether the host solver is worth avoiding where no graph is needed.
        reasons: one sentence for each choice.
    """

    structure: ProblemStructure
    platform: Platform
    tuning: Tuning
    warm_start: WarmStart
    stages: tuple[Stage, ...]
    is_single_kernel: bool
    has_compensated_backup: bool
    has_local_accuracy: bool
    has_proof: bool
    is_partial: bool
    lane_count: int
    block_size: int
    stretch_length: int
    has_cheap_table: bool
    has_costly_factors: bool
    reasons: tuple[str, ...]

    @property
    def shares_products(self) -> bool:
        """Whether the members of a batch first sweep together, by one matrix product."""
        is_dense = self.warm_start in (WarmStart.DENSE_SWEEPS, WarmStart.SHORTLIST)
        return is_dense and not self.is_single_kernel

    def select_for_batch(self, size: int) -> SolvePlan:
        return select_plan(self.structure, self.platform, Batching(size), self.tuning)

    def __str__(self) -> str:
        model = self.structure.model
        title = (
            f"Plan for {model.num_states:,} states and {model.num_actions:,} actions "
            f"({model.layout.value}, {np.dtype(model.dtype)}, {self.platform.value})"
        )
        return "\n  ".join([title, *self.reasons])


@lru_cache(maxsize=256)
def select_plan(
    structure: ProblemStructure, platform: Platform, batching: Batching, tuning: Tuning
) -> SolvePlan:
    """Select the stages for a problem of this structure. This function is pure."""
    platform, model = Platform(tuning.platform or platform), structure.model
    state_entries = model.num_actions * model.row_width
    warm_start, warm_start_reason = _select_warm_start(structure, platform, tuning)
    rules = (*tuning.preconditioner_rules, *_PRECONDITIONER_RULES)
    stages, stage_reason = next(filter(None, (rule(structure, platform, tuning) for rule in rules)))
    # A kernel cannot call a library, which a user's method or preconditioner may do.
    is_single_kernel = stages == (Stage(GaussJordan()),) and structure.method_name != "custom"

    is_float32 = np.dtype(model.dtype) == np.float32
    # The bound at discount 1 is known only at the end, so it cannot ask for a deferred stage.
    defers = structure.attempt == 0 and not structure.may_be_undiscounted
    compensates = (is_float32 or structure.attempt == 1) and not defers and not structure.is_inner
    compensates &= model.has_outcomes
    defers_stages = defers and structure.graph is not None and structure.graph.is_shallow

    has_lanes = not structure.is_soft and state_entries <= tuning.max_lane_entries
    has_lanes &= warm_start is WarmStart.GAUSS_SEIDEL
    lane_count = min(batching.size, tuning.lane_count) if has_lanes else 1
    block_size = tuning.max_block_entries // (model.num_states * state_entries)
    block_size = 1 if platform is Platform.CPU else max(1, min(batching.size, block_size))
    iteration_entries = model.num_states * (state_entries + 200 * structure.policy_width)

    stage_names = ["sweeps", *(_describe_stage(stage) for stage in stages)]
    reasons = [
        f"Method: {structure.method_name or 'inexact Newton'}, stopped on the error bound.",
        f"Warm start: {warm_start.value}, because {warm_start_reason}.",
        f"Linear solve: {', then '.join(stage_names)}, because {stage_reason}.",
    ]
    if defers_stages:
        reasons.append("The graph is shallow, so later stages compile only if sweeps are slow.")
    if is_single_kernel:
        reasons.append("The loop is one native function, because dispatch would dominate.")
    if model.has_outcomes and (compensates or defers):
        reasons.append("A compensated backup follows if rounding leaves too large a bound.")
    if batching.size > 1:
        reasons.append(f"Batch: {block_size} side by side, and {lane_count} in the warm start.")
    return SolvePlan(
        structure=structure,
        platform=platform,
        tuning=tuning,
        warm_start=warm_start,
        stages=() if defers_stages else stages,
        is_single_kernel=is_single_kernel,
        has_compensated_backup=compensates,
        has_local_accuracy=not (structure.is_inner or structure.has_tolerance),
        has_proof=structure.may_be_undiscounted or (compensates and structure.may_terminate),
        is_partial=defers,
        lane_count=lane_count,
        block_size=block_size,
        stretch_length=max(1, min(tuning.stretch_entries // iteration_entries, 100_000)),
        has_cheap_table=model.num_states * state_entries <= tuning.max_table_entries,
        has_costly_factors=model.num_states >= tuning.min_trial_states,
        reasons=tuple(reasons),
    )


def _describe_stage(stage: Stage) -> str:
    name = type(stage.preconditioner).__name__
    return name if stage.max_steps is None else f"{stage.max_steps} BiCGStab steps with {name}"


def _fits_single_kernel(structure: ProblemStructure, platform: Platform, tuning: Tuning) -> bool:
    model = structure.model
    # A small dense product is unrolled, and so is no reduction.
    width = {Layout.DENSE: 1, Layout.PADDED: model.row_width}.get(model.layout)
    return (
        platform is Platform.CPU
        and width is not None
        and model.num_states <= min(tuning.max_kernel_states, MAX_KERNEL_COLUMNS)
        and model.num_states * model.num_actions * width <= MAX_KERNEL_REDUCTION
    )


def _select_warm_start(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> tuple[WarmStart, str]:
    model = structure.model
    if structure.method_name is not None:
        return WarmStart.NONE, "a method was requested"
    if model.layout is Layout.DENSE:
        is_large = model.num_states >= tuning.min_large_dense_states and model.num_actions > 1
        if is_large and not structure.is_soft:
            return WarmStart.SHORTLIST, "reading a large dense table is the main cost"
        return WarmStart.DENSE_SWEEPS, "they solve a model that mixes quickly"
    has_short_rows = model.num_actions * model.row_width < MAX_KERNEL_REDUCTION
    if model.layout is not Layout.PADDED or not has_short_rows:
        return WarmStart.NONE, "none applies to this model"
    if structure.graph and not structure.graph.has_goal:
        return WarmStart.REWARDS, "most states reach no absorbing state"
    warm_start = WarmStart.GAUSS_SEIDEL if platform is Platform.CPU else WarmStart.JACOBI
    return warm_start, "a Newton step propagates the value of a goal only a short distance"


def _select_small(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection | None:
    if not _fits_single_kernel(structure, platform, tuning):
        return None
    return (Stage(GaussJordan()),), "the matrix is small"


def _select_dense(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection | None:
    size = structure.model.num_states
    if structure.model.layout is not Layout.DENSE:
        return None
    if size < tuning.min_large_dense_states:
        return (Stage(DenseLU()),), "the matrix is dense"
    stages = Stage(ConstantMode(), size // 10), Stage(DenseLU())
    return stages, "a dense factorisation costs about S / 10 products"


def _select_deterministic(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection | None:
    if structure.model.layout is not Layout.PADDED or structure.policy_width > 1:
        return None
    return (Stage(PointerDoubling()),), "a policy gives each state one successor"


def _select_sparse(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection | None:
    if structure.model.layout not in (Layout.PADDED, Layout.COORDINATES):
        return None
    sweep_count, graph = _get_smoothing_sweeps(structure, tuning), structure.graph
    if platform is Platform.CPU:
        two_level = TwoLevel(sweep_count, bandwidth_index=graph.bandwidth_index if graph else None)
    else:
        two_level = TwoLevel(sweep_count, tuning.max_accelerator_aggregates)
    return (Stage(two_level, tuning.two_level_krylov_steps),), "the graph gives aggregates"


def _select_lattice(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection | None:
    length = max(structure.model.lattice_shape, default=0)
    is_long = length >= max(tuning.min_long_axis, 4 * structure.model.num_actions)
    if not is_long and length < tuning.min_very_long_axis:
        return None
    two_level = TwoLevel(_get_smoothing_sweeps(structure, tuning), tuning.max_boxes)
    plain = Stage(ConstantMode(), tuning.lattice_krylov_steps)
    return (plain, Stage(two_level, tuning.two_level_krylov_steps)), f"an axis has {length} points"


def _select_matrix_free(
    structure: ProblemStructure, platform: Platform, tuning: Tuning
) -> StageSelection:
    return (Stage(ConstantMode(), tuning.krylov_steps),), "only products are available"


def _get_smoothing_sweeps(structure: ProblemStructure, tuning: Tuning) -> int:
    sweep_count = tuning.smoothing_entries // max(structure.policy_width, 2)
    return max(tuning.min_smoothing_sweeps, sweep_count)


_PRECONDITIONER_RULES: tuple[PreconditionerRule, ...] = (
    _select_small,
    _select_dense,
    _select_deterministic,
    _select_sparse,
    _select_lattice,
    _select_matrix_free,
)
