"""The fixed set of solver calls. Each is compiled once, and then solves many models."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxbellman as jb
from tests import forms

BATCH_SIZE = 8
HORIZON = 7
# Ends a runaway solve of the default method. The checks flag smaller counts too.
MAX_ITERATIONS = 2000


class Program(NamedTuple):
    """A solver call with static shapes.

    Attributes:
        criterion: "hard", "soft", "policy" (evaluation), "finite", "terminating" (discount 1,
            every policy ends), or, by graph analysis, "total", "reachability" and "average".
        form: a key of `_BUILDERS`.
        dtype: "float32" runs with `jax_enable_x64` off, as it is by default.
        mode: "eager", or "jit" or "vmap" with a derivative in "forward" or "reverse" mode.
        shape: (S, A, K). K is None for full rows, and the size of the chain for "factored",
            which has no `next_state` if A = S / K.
        vector_discount: whether each state has its own discount.
        topology: the name of a transition graph that is concrete, and the same for all models.
        method: the solver's `method`.
        weight: the number of batches in one cycle of the schedule.
    """

    criterion: str
    form: str
    dtype: str
    mode: str
    shape: tuple[int, int, int | None] = (6, 3, None)
    vector_discount: bool = False
    topology: str | None = None
    method: str | None = None
    weight: int = 3

    def __str__(self):
        details = "vector discount" * self.vector_discount, self.topology, self.method
        return ", ".join([*self[:4], f"S={self.shape[0]}", *filter(None, details)])


_F32, _F64 = "float32", "float64"
_FACTORED, _DENSE, _WIDE = (8, 3, 2), (256, 3, None), (200, 100, 2)
_large = partial(Program, weight=1)

PROGRAMS = (
    Program("hard", "dense", _F32, "vmap forward", vector_discount=True),
    Program("hard", "dense", _F64, "jit reverse"),
    Program("hard", "dense", _F32, "eager", vector_discount=True),
    Program("hard", "sparse", _F32, "eager"),
    Program("hard", "sparse", _F64, "vmap reverse", vector_discount=True),
    Program("hard", "ragged", _F32, "vmap reverse"),
    Program("hard", "ragged", _F64, "jit forward", vector_discount=True),
    Program("hard", "functional", _F32, "jit forward"),
    Program("hard", "functional", _F64, "vmap forward", vector_discount=True),
    Program("hard", "factored", _F32, "jit reverse", _FACTORED, vector_discount=True),
    Program("hard", "factored", _F64, "vmap forward", _FACTORED),
    Program("hard", "edited", _F32, "jit forward"),
    Program("hard", "dense", _F64, "eager", method="value_iteration", weight=1),
    Program("hard", "dense", _F32, "eager", method="policy_iteration", weight=1),
    Program("hard", "dense", _F64, "eager", method="modified_policy_iteration", weight=1),
    Program("soft", "dense", _F64, "vmap reverse", vector_discount=True),
    Program("soft", "sparse", _F32, "vmap forward"),
    Program("soft", "ragged", _F64, "jit forward"),
    Program("soft", "functional", _F32, "jit reverse", vector_discount=True),
    Program("soft", "factored", _F32, "vmap forward", _FACTORED),
    Program("policy", "dense", _F32, "vmap reverse"),
    Program("policy", "ragged", _F64, "jit forward", vector_discount=True),
    Program("finite", "dense", _F32, "vmap forward", vector_discount=True),
    Program("finite", "sparse", _F64, "jit reverse"),
    Program("finite", "ragged", _F32, "jit forward"),
    Program("finite", "functional", _F64, "vmap forward"),
    Program("finite", "factored", _F32, "vmap reverse", _FACTORED),
    *(
        Program(criterion, "dense", dtype, "eager", (5, 2, None), weight=1)
        for criterion in ("total", "average")
        for dtype in (_F32, _F64)
    ),
    _large("hard", "dense", _F32, "vmap reverse", _DENSE),
    _large("hard", "dense", _F64, "jit forward", _DENSE, vector_discount=True),
    _large("soft", "dense", _F32, "jit reverse", _DENSE),
    _large("terminating", "dense", _F32, "jit forward", _DENSE),
    _large("hard", "sparse", _F64, "jit forward", (1000, 2, 1), topology="ring"),
    _large("hard", "sparse", _F32, "vmap reverse", (256, 4, 3), topology="grid"),
    _large("hard", "sparse", _F32, "jit forward", (300, 3, 2), vector_discount=True),
    _large("soft", "sparse", _F64, "vmap forward", (300, 3, 2)),
    _large("hard", "functional", _F32, "vmap forward", (300, 3, 2)),
    _large("hard", "factored", _F32, "jit reverse", _WIDE),
    _large("finite", "factored", _F64, "jit forward", _WIDE),
    _large("reachability", "sparse", _F64, "eager", (256, 4, 3), topology="grid"),
)
_SCHEDULE = [program for turn in range(3) for program in PROGRAMS if turn < program.weight]


def get_program(seed):
    """Return the program of `seed`. Each `BATCH_SIZE` consecutive seeds form one batch."""
    return _SCHEDULE[seed // BATCH_SIZE % len(_SCHEDULE)]


class Parameters(NamedTuple):
    """The arguments that are differentiated."""

    probabilities: np.ndarray  # (S, A, K), or the (Z, Z) chain of a factored model
    rewards: np.ndarray  # (S, A)
    discount: np.ndarray  # () or (S,)


class Inputs(NamedTuple):
    """The arguments of one solve. Those that the program does not take are None."""

    parameters: Parameters
    tangent: Parameters  # the direction of the derivative
    cotangent: np.ndarray  # the weight of each value in a reverse-mode derivative
    successors: np.ndarray | None  # (S, A, K), or the (S, A) next x of a factored model
    terminal: np.ndarray | None
    temperature: np.ndarray | None
    policy: np.ndarray | None
    terminal_values: np.ndarray | None


def _build_dense(probabilities, rewards, inputs):
    return jb.DenseMDP(probabilities, rewards, terminal=inputs.terminal)


def _build_edited(probabilities, rewards, inputs):
    """Replace the leaves of another model, as an optimizer does."""
    self_loops = np.broadcast_to(np.eye(len(rewards))[:, None], probabilities.shape)
    template = jb.DenseMDP(self_loops, np.zeros(rewards.shape))
    leaves = probabilities, rewards
    return eqx.tree_at(lambda mdp: (mdp.transitions, mdp.rewards), template, leaves)


def _build_sparse(probabilities, rewards, inputs):
    if inputs.successors is None:
        return forms.sparse(probabilities, rewards)
    return jb.SparseMDP(inputs.successors, probabilities, rewards, terminal=inputs.terminal)


def _look_up_step(tables, state, action, event):
    successors, probabilities, rewards = (table[state[0], action] for table in tables)
    return successors[event][None], probabilities[event], rewards


def _build_functional(probabilities, rewards, inputs):
    if inputs.successors is None:
        return forms.functional(probabilities, rewards)
    state_count, *counts = probabilities.shape
    tables = inputs.successors, probabilities, rewards
    return jb.FunctionalMDP(_look_up_step, (state_count,), *counts, tables, tabulate=False)


def _build_factored(chain, rewards, inputs):
    rewards = rewards.reshape(-1, len(chain), rewards.shape[1])
    next_state = None if inputs.successors is None else inputs.successors.reshape(rewards.shape)
    return jb.FactoredMDP(chain, rewards, next_state=next_state)


_BUILDERS = {
    "dense": _build_dense,
    "edited": _build_edited,
    "sparse": _build_sparse,
    "ragged": lambda probabilities, rewards, _: forms.ragged(probabilities, rewards),
    "functional": _build_functional,
    "factored": _build_factored,
}


def _solve(program, inputs, parameters):
    probabilities, rewards, discount = parameters
    mdp = _BUILDERS[program.form](probabilities, rewards, inputs)
    match program.criterion:
        case "finite":
            return jb.solve_finite(mdp, HORIZON, discount, terminal_values=inputs.terminal_values)
        case "policy":
            return jb.evaluate(mdp, inputs.policy, discount, max_iterations=MAX_ITERATIONS)
    options = {"method": program.method} if program.method else {"max_iterations": MAX_ITERATIONS}
    return jb.solve(mdp, discount, temperature=inputs.temperature, **options)


def _solve_with_derivative(program, inputs):
    """Return the solution, and the JVP of its values or their VJP in the parameters."""

    def compute_values(parameters):
        solution = _solve(program, inputs, parameters)
        return solution.values, solution

    if program.mode.endswith("forward"):
        primals, tangents = (inputs.parameters,), (inputs.tangent,)
        _, derivative, solution = jax.jvp(compute_values, primals, tangents, has_aux=True)
        return solution, derivative
    values, pullback, solution = jax.vjp(compute_values, inputs.parameters, has_aux=True)
    return solution, pullback(jnp.broadcast_to(inputs.cotangent, values.shape))[0]


_compiled = {}


def _get_compiled(program, successors):
    """Return the jitted call. With a topology, `successors` is a constant of the program."""

    def call(inputs):
        constants = {"successors": successors} if program.topology else {}
        return _solve_with_derivative(program, inputs._replace(**constants))

    is_batched = program.mode.startswith("vmap")
    return _compiled.setdefault(program, jax.jit(jax.vmap(call) if is_batched else call))


def run_eagerly(program, inputs):
    """Return the solution of a plain call with NumPy arguments."""
    with jax.enable_x64(program.dtype == _F64):
        return jax.device_get(_solve(program, inputs, inputs.parameters))


def run_compiled(program, batch):
    """Return (solution, derivative) for each of the `Inputs` in `batch`, as NumPy arrays."""
    call = _get_compiled(program, batch[0].successors)
    with jax.enable_x64(program.dtype == _F64):
        if not program.mode.startswith("vmap"):
            return [jax.device_get(call(inputs)) for inputs in batch]
        results = jax.device_get(call(jax.tree.map(lambda *leaves: np.stack(leaves), *batch)))
    return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(batch))]
