"""From a problem's structure to the plan for the platform and batch in which it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbellman._backend.batching import call_with_sequential_vmap
from jaxbellman._backend.kernels import run_as_kernel
from jaxbellman._backend.meshes import call_on_batch_shards
from jaxbellman._backend.platform import Platform, dispatch_by_platform, get_default_platform
from jaxbellman._backend.tracing import is_traced
from jaxbellman.models.base import MDP
from jaxbellman.models.structure import Layout
from jaxbellman.solvers.selection import (
    Batching,
    GraphFacts,
    ProblemStructure,
    SolvePlan,
    Tuning,
    select_plan,
)

_DEFAULT_TUNING = Tuning()


class Planner(NamedTuple):
    """The arguments of `select_plan` that are known before lowering. It is a static argument."""

    structure: ProblemStructure
    tuning: Tuning | None = None

    @classmethod
    def from_model(cls, mdp: MDP, tuning: Tuning | None = None, **facts: Any) -> Planner:
        """Describe a validated model. `facts` are further fields of `ProblemStructure`."""
        model = mdp.structure
        is_large = model.num_states >= (tuning or _DEFAULT_TUNING).min_specialised_states
        has_graph = is_large and model.layout in (Layout.PADDED, Layout.COORDINATES)
        return cls(
            ProblemStructure(model, _read_graph(mdp) if has_graph else None, **facts), tuning
        )

    def replace_facts(self, **facts: Any) -> Planner:
        return self._replace(structure=self.structure._replace(**facts))

    def select(self, platform: Platform | None = None, batch_size: int = 1) -> SolvePlan:
        platform, tuning = platform or get_default_platform(), self.tuning or _DEFAULT_TUNING
        return select_plan(self.structure, platform, Batching(batch_size), tuning)

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function(plan, *arguments)` with the plan for the platform of the lowering."""
        dispatch = partial(dispatch_by_platform, lambda at, *x: function(self.select(at), *x))
        return call_on_batch_shards(dispatch, *arguments)


def map_members[Result](
    function: Callable[..., Result], plan: SolvePlan, *arguments: Any
) -> Result:
    """Call `function(plan, *arguments)`, on as many members of a batch at a time as `plan` says."""
    return call_with_sequential_vmap(
        partial(function, plan),
        *arguments,
        get_block_size=lambda size: plan.select_for_batch(size).block_size,
    )


def run_serially[Result](
    plan: SolvePlan, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Call `function(*arguments)`, as one native function if `plan` says so."""
    return run_as_kernel(function, *arguments) if plan.is_single_kernel else function(*arguments)


def _read_graph(mdp: Any) -> GraphFacts | None:
    graph = mdp.graph
    scalars = graph.reaching_count, graph.aggregation.count, graph.aggregation.bandwidth_index
    if is_traced(scalars):
        return None
    reaching_count, aggregate_count, bandwidth_index = (int(np.asarray(x)) for x in scalars)
    return GraphFacts(reaching_count > 0, aggregate_count == 1, bandwidth_index)
