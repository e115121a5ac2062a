"""Validation of the arguments that accompany a model: discounts, values, states and policies."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxbellman._backend.meshes import run_per_device
from jaxbellman._backend.tracing import evaluate_if_concrete, get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.labels import Labels
from jaxbellman.models.validation import Checks, as_array

_MAX_INT32 = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Index:
    """Marks numbers as indices of states or actions, for a model whose labels are numbers too.

    Example:
        >>> mdp = jb.problems.forest().with_labels([2, 1, 0], [1, 0])
        >>> round(float(jb.solve(mdp, 0.9).value_of(jb.Index(0))), 3)  # the first state
        26.244
    """

    value: Int[ArrayLike, "..."] | Sequence[int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Label:
    """Marks an array of numbers as labels of states or actions, and not as their indices.

    Example:
        >>> mdp = jb.problems.forest().with_labels([2, 1, 0], [1, 0])
        >>> jb.evaluate(mdp, jb.Label([1, 1, 0]), 0.9).policy.tolist()
        [0, 0, 1]
    """

    value: ArrayLike | Sequence[Hashable] | Hashable


@runtime_checkable
class SupportsPolicy(Protocol):
    """The result of any solver."""

    @property
    def labels(self) -> Labels | None: ...

    @property
    def horizon(self) -> int | None: ...

    def get_policy(self) -> Array:
        """The probabilities if the policy is stochastic, and else the actions."""


type Kind = Literal["state", "action"]
type Vector = Float[ArrayLike, " S"] | Sequence[float]
type Discount = Float[ArrayLike, ""] | Vector
type StateLike = Hashable | Int[ArrayLike, ""] | Index | Label
type PolicyLike = (
    Int[ArrayLike, " S"]
    | Float[ArrayLike, "S A"]
    | Sequence[Hashable | Sequence[float]]
    | Mapping[Hashable, Hashable]
    | Index
    | Label
    | SupportsPolicy
)
type CheckedArray = Array | np.ndarray


def check_model(mdp: object) -> MDP:
    """Return the validated model, which is the only one that internal code may compute with."""
    if not isinstance(mdp, MDP):
        raise ModelError(f"Expected a model, such as a DenseMDP, not {type(mdp).__name__}.")
    if mdp.batch_shape:
        raise ModelError("This is a batch of models. Apply the function to it with jax.vmap.")
    return mdp.validate()


def check_discount(checks: Checks, mdp: MDP, discount: Discount) -> float | CheckedArray:
    """Return a scalar or (S,) discount in [0, 1].

    `jit` may already have rounded it to float32, so every certificate allows for that rounding.
    """
    if isinstance(discount, float | int) and 0 <= discount <= 1:
        return float(discount)
    array = as_array(discount, "discount")
    if array.shape not in ((), (mdp.num_states,)):
        raise ModelError(
            f"discount must be a scalar or have shape ({mdp.num_states},), not {array.shape}. "
            "To sweep over discounts, use jax.vmap."
        )
    checks.require(
        (array >= 0) & (array <= 1),
        lambda *state: (
            f"The discount{' at ' + checks.format_state(*state) if state else ''} is "
            f"{array[state]}. It must be from 0 to 1."
        ),
    )
    return _as_floating(array)


def check_nonnegative(
    checks: Checks, scalar: Float[ArrayLike, ""] | None, name: str
) -> float | CheckedArray | None:
    """Return None, or a finite non-negative scalar such as a temperature or a tolerance."""
    if scalar is None:
        return None
    if isinstance(scalar, float | int) and 0 <= scalar < np.inf:
        return float(scalar)
    array = _as_floating(as_array(scalar, name))
    if array.shape:
        raise ModelError(f"{name} must be a scalar, not of shape {array.shape}. Use jax.vmap.")
    checks.require(
        (array >= 0) & (array < np.inf),
        lambda: f"{name} is {array}. It must be finite and not negative.",
    )
    return array


def check_max_iterations(max_iterations: Int[ArrayLike, ""] | None) -> int | Array | None:
    """Return None, or a whole number of at least 1."""
    if max_iterations is None or isinstance(max_iterations, jax.core.Tracer):
        return max_iterations  # type: ignore[return-value]
    limit = as_array(max_iterations, "max_iterations")
    if limit.shape or not limit >= 1 or limit != np.floor(limit):
        raise ModelError(f"max_iterations is {limit}. It must be a whole number of at least 1.")
    return int(min(limit, _MAX_INT32))


def check_count(count: int, name: str) -> int:
    """Return a non-negative whole number that determines the shape of a result."""
    if is_traced(count):
        raise ModelError(f"{name} sets the shape of the result, so it must be a static argument.")
    is_scalar = np.ndim(count) == 0 and np.asarray(count).dtype.kind in "iuf"
    if not is_scalar or not 0 <= count < _MAX_INT32 or count != int(count):
        raise ModelError(f"{name} is {count!r}. It must be an integer from 0 to 2³¹ - 2.")
    return int(count)


def check_values(checks: Checks, mdp: MDP, values: Vector, name: str = "values") -> CheckedArray:
    """Return (S,) finite numbers."""
    array = as_array(values, name)
    if array.shape != (mdp.num_states,):
        raise ModelError(f"{name} must have shape ({mdp.num_states},), not {array.shape}.")
    checks.require(
        get_array_namespace(array).isfinite(array),
        lambda state: (
            f"{name} at {checks.format_state(state)} is {array[state]}. It must be finite."
        ),
    )
    return array


def _as_floating(array: CheckedArray) -> CheckedArray:
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


class _LabelTable(NamedTuple):
    """The index of each label. `numeric` is empty if each numeric label is its own index."""

    indices: dict[Hashable, int]
    numeric: np.ndarray  # sorted
    numeric_indices: np.ndarray


def _build_label_table(names: Sequence[Hashable]) -> _LabelTable:
    indices = {label: index for index, label in enumerate(names)}
    numeric: list[Any] = [label for label in indices if isinstance(label, Real)]
    numeric.sort()
    if all(label == indices[label] for label in numeric):
        numeric = []
    return _LabelTable(
        indices, np.array(numeric), np.array([indices[x] for x in numeric], np.int32)
    )


_STATE_TABLES: WeakKeyDictionary[Labels, _LabelTable] = WeakKeyDictionary()


def _get_label_table(labels: Labels | None, kind: Kind) -> _LabelTable:
    if labels and kind == "action":
        return _build_label_table(labels.actions)
    if not labels or not labels.is_concrete:
        return _build_label_table(())
    if labels not in _STATE_TABLES:
        _STATE_TABLES[labels] = _build_label_table(labels.states)
    return _STATE_TABLES[labels]


def _is_traced_label(given: object, labels: Labels | None, kind: Kind) -> bool:
    """Whether `given` is a tuple that only a traced or batched lookup can find in the labels."""
    return bool(labels and kind == "state" and isinstance(given, tuple) and not labels.is_concrete)


def get_indices(
    given: object,
    labels: Labels | None,
    count: int,
    kind: Kind,
    used: Bool[ArrayLike, "..."] = True,
) -> Int[Array | np.ndarray, "..."]:
    """Convert states or actions to int32 indices. This is the library's one rule for labels.

    A label means its state or action, and any other whole number is an index. If the labels are
    numbers other than their indices, a single number is a label. An array of numbers is then read
    in the only way that fits all its entries, and is an error if both ways fit and they differ.
    `Index` and `Label` select the reading.

    Args:
        given: one state or action, or a sequence or array of them.
        labels: the model's labels.
        count: the number of states or actions.
        kind: whether `given` holds states or actions.
        used: false for the entries that the caller ignores.

    Returns:
        An array in the shape of `given`, with -1 for each entry that the model does not have.
    """
    table = _get_label_table(labels, kind)
    if isinstance(given, Index):
        return _convert_numbers(as_array(given.value, f"An Index of {kind}s"), count)
    is_label = isinstance(given, Label)
    if isinstance(given, Label):
        if not labels:
            raise ModelError(f"The {kind}s are marked as labels, but the model has no labels.")
        given = given.value
    if labels and _is_traced_label(given, labels, kind):
        return _convert_numbers(jnp.asarray(labels.get_state_index(given)), count)
    entries = _as_entries(given, table.indices, kind)
    if entries.dtype == object or (is_label and not is_traced(entries)):
        # Among labels of other types, a number is an index unless some labels are numbers.
        numbered = range(0 if is_label or table.numeric.size else count)

        def get_entry_index(entry: object) -> int:
            if isinstance(entry, Hashable) and entry in table.indices:
                return table.indices[entry]
            return int(entry) if isinstance(entry, Real) and entry in numbered else -1  # type: ignore[call-overload]

        return np.vectorize(get_entry_index, otypes=[np.int32])(entries)
    as_indices = _convert_numbers(entries, count)
    if not table.numeric.size:
        return as_indices
    as_labels = _convert_numeric_labels(entries, table)
    if is_label or isinstance(given, Real):
        return as_labels
    if is_traced(entries, used):
        if (_convert_numbers(table.numeric, count) < 0).all():
            return jnp.where(as_labels >= 0, as_labels, as_indices)
    else:
        used = np.asarray(used)
        labels_fit, indices_fit = (np.all(x >= 0, where=used) for x in (as_labels, as_indices))
        if not (labels_fit and indices_fit) or np.all(as_labels == as_indices, where=used):
            return as_indices if indices_fit else as_labels
    raise ModelError(
        f"The model's {kind} labels are numbers, so these {kind}s could be labels or indices. "
        "Wrap them in jb.Label(...) or jb.Index(...)."
    )


def get_index(
    given: StateLike, labels: Labels | None, count: int, kind: Kind = "state"
) -> Int[Array | np.ndarray, ""]:
    """`get_indices` for one state or action. An unknown one is an error unless it is traced."""
    index = get_indices(given, labels, count, kind)
    if _is_traced_label(given, labels, kind):
        return jnp.asarray(index)
    if index.shape or (not is_traced(index) and index < 0):
        raise ModelError(f"The model has no {kind} {given!r}.")
    return index


def get_shape(given: object, labels: Labels | None, kind: Kind) -> tuple[int, ...]:
    """The shape of an array or nested sequence, in which a tuple that is a label is one entry."""
    given = given.value if isinstance(given, Index | Label) else given
    if _is_traced_label(given, labels, kind):
        return ()
    return _as_entries(given, _get_label_table(labels, kind).indices, kind).shape


def _as_entries(given: object, known: Mapping[Hashable, int], kind: Kind) -> CheckedArray:
    """An array of numbers if `given` holds nothing else, or else a NumPy array of objects."""
    if is_traced(given):
        return as_array(given, f"{kind}s")
    if getattr(getattr(given, "dtype", None), "kind", "O") in "biuf":
        return np.asarray(given)
    if isinstance(given, str | bytes) or not np.iterable(given) or _is_tuple_label(given, known):
        return np.asarray(given) if isinstance(given, Real) else _as_objects([given]).reshape(())
    items = given.tolist() if hasattr(given, "tolist") else list(given)  # type: ignore[call-overload]
    if not any(_is_tuple_label(item, known) for item in items):
        with suppress(ModelError):
            return as_array(items, f"{kind}s")
    return _as_objects(items)


def _is_tuple_label(entry: object, known: Mapping[Hashable, int]) -> bool:
    try:
        return isinstance(entry, tuple) and entry in known
    except TypeError:  # The tuple holds an unhashable item.
        return False


def _as_objects(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _convert_numbers(numbers: CheckedArray, count: int) -> CheckedArray:
    """Whole numbers below `count` as int32, and -1 for all others."""
    xp = get_array_namespace(numbers)
    if jnp.issubdtype(numbers.dtype, jnp.floating):
        numbers = xp.where(numbers == xp.floor(numbers), numbers, -1).astype(float)
    elif numbers.dtype.itemsize < 4:
        numbers = numbers.astype(np.int32)
    in_range = (numbers >= 0) & (numbers < count)
    return xp.where(in_range, xp.where(in_range, numbers, 0).astype(np.int32), -1)


def _convert_numeric_labels(numbers: CheckedArray, table: _LabelTable) -> CheckedArray:
    xp = get_array_namespace(numbers)
    dtype = np.result_type(numbers.dtype, table.numeric.dtype)
    dtype = dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)
    numbers, keys = numbers.astype(dtype), xp.asarray(table.numeric, dtype)
    positions = xp.minimum(xp.searchsorted(keys, numbers), keys.size - 1)
    return xp.where(keys[positions] == numbers, xp.asarray(table.numeric_indices)[positions], -1)


def have_different_labels(first: Labels | None, second: Labels | None) -> bool:
    """Whether both sets of labels are present and readable, and they differ."""
    return bool(first and second and first.is_concrete and second.is_concrete and first != second)


def check_solution(checks: Checks, mdp: MDP, solution: SupportsPolicy) -> CheckedArray:
    """Return a solution's actions or probabilities, with the period first if it has a horizon."""
    policy = as_array(solution.get_policy(), "policy")
    shape = policy.shape[solution.horizon is not None :]
    is_stochastic = jnp.issubdtype(policy.dtype, jnp.floating)
    if len(shape) > 1 + is_stochastic:
        raise ModelError("This is a batch of solutions. Apply the function to it with jax.vmap.")
    if shape[0] != mdp.num_states:
        raise ModelError(f"The solution has {shape[0]} states, and the model {mdp.num_states}.")
    if have_different_labels(solution.labels, checks.labels):
        raise ModelError("The solution and the model differ in their labels, or in their order.")
    checks.require(
        policy >= 0, lambda *_: "The solution is that of a failed solve, so it has no policy."
    )
    return policy


def check_policy(checks: Checks, mdp: MDP, policy: PolicyLike) -> CheckedArray:
    """Return (S,) available actions or (S, A) probabilities. Terminal states get action 0.

    A solution stands for its own policy, which at a temperature is the softmax policy.
    """
    action_count, shape = mdp.num_actions, (mdp.num_states, mdp.num_actions)
    nonterminal = get_array_namespace(mdp.nonterminal_mask).asarray(mdp.nonterminal_mask) > 0
    if isinstance(policy, SupportsPolicy):
        policy = _get_stationary_policy(checks, mdp, policy)
    elif isinstance(policy, Mapping) or _is_labelled_series(policy):
        policy = _convert_mapping(checks, mdp, policy, nonterminal)  # type: ignore[arg-type]
    given = policy.value if isinstance(policy, Index | Label) else policy
    entries = _as_entries(given, _get_label_table(checks.labels, "action").indices, "action")
    if entries.shape not in (shape[:1], shape):
        raise ModelError(
            f"policy must be actions of shape {shape[:1]} or probabilities of shape {shape}, "
            f"not of shape {entries.shape}."
        )
    xp = get_array_namespace(entries, nonterminal)
    if entries.ndim == 1:
        actions = get_indices(policy, checks.labels, action_count, "action", nonterminal)
        checks.require(
            (actions >= 0) | ~nonterminal,
            lambda state: (
                f"The policy at {checks.format_state(state)} is action "
                f"{entries.tolist()[state]!r}, which is neither a label nor an index. "
                f"Actions run from 0 to {action_count - 1}."
            ),
        )
        checked = xp.where((actions >= 0) & nonterminal, actions, 0).astype(np.int32)
    else:
        entries = _as_floating(entries)
        first_action = np.eye(1, action_count, dtype=entries.dtype)
        checked, _ = checks.normalize_rows(
            xp.where(nonterminal[:, None], entries, first_action),
            nonterminal,
            mdp.dtype,
            lambda state: f"{checks.format_state(state)} of the policy",
        )
    with evaluate_if_concrete(mdp, checked):
        unavailable = _find_unavailable_actions(mdp.drop_labels(), checked)
    unavailable = unavailable if is_traced(unavailable) else np.asarray(unavailable)
    checks.require(
        unavailable < 0,
        lambda state: (
            f"The policy uses {checks.format_state(state, int(unavailable[state]))}, which is "
            "unavailable."
        ),
    )
    return checked


def _get_stationary_policy(
    checks: Checks, mdp: MDP, solution: SupportsPolicy
) -> Index | CheckedArray:
    policy = check_solution(checks, mdp, solution)
    if solution.horizon is not None:
        message = (
            "This function follows one policy in every period, but the finite-horizon solution "
            "has no such policy. Select a period, as in solution.get_policy()[0]."
        )
        if not solution.horizon:
            raise ModelError(message)
        checks.require(policy == policy[:1], lambda *_: message)
        policy = policy[0]
    return Index(policy) if policy.ndim == 1 else policy


def _is_labelled_series(policy: object) -> bool:
    """Whether this is a pandas Series whose index holds states, in an order of its own."""
    is_series = hasattr(policy, "items") and getattr(policy, "ndim", None) == 1
    return is_series and type(policy.index).__name__ != "RangeIndex"  # type: ignore[attr-defined]


def _convert_mapping(
    checks: Checks, mdp: MDP, policy: Mapping[Hashable, Hashable], nonterminal: CheckedArray
) -> Index:
    """Convert a mapping from states to actions, which may omit the terminal states."""
    actions = np.full(mdp.num_states, -1, np.int32)
    for state, action in policy.items():
        index = get_index(state, checks.labels, mdp.num_states)
        if is_traced(nonterminal) or nonterminal[index]:
            actions[index] = get_index(action, checks.labels, mdp.num_actions, "action")
    checks.require(
        (actions >= 0) | ~nonterminal,
        lambda state: f"The policy has no action for {checks.format_state(state)}.",
    )
    return Index(actions)


@jax.jit
@run_per_device
def _find_unavailable_actions(mdp: MDP, policy: Array) -> Int[Array, " S"]:
    """For each state, an unavailable action that the policy takes there, or -1."""
    if policy.ndim == 1:
        return jnp.where(mdp.restrict(policy).mask[:, 0], -1, policy)
    unavailable = (policy > 0) & ~mdp.mask
    return jnp.where(unavailable.any(axis=1), jnp.argmax(unavailable, axis=1), -1)
