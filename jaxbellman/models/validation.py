"""Input checks, which raise `ModelError` for concrete arrays and set a flag for traced ones."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Int, Real

from jaxbellman._backend.tracing import get_array_namespace, get_concrete_values, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.models.labels import Labels, format_state
from jaxbellman.models.rounding import CheckedArray, allocate_aligned, cast_floats
from jaxbellman.models.rows import PADDED, CheckedRows, RowLayout

ROW_TOLERANCE = 1e-4
MAX_INDEX = 2**31 - 1

# What a user may pass as an array: also nested lists, which may hold tracers.
type ArrayInput = ArrayLike | Sequence[ArrayInput]


def as_array(data: object, parameter: str) -> Real[CheckedArray, "..."]:
    """Convert `data` to real numbers. The result may share memory with `data`."""
    try:
        array = _stack_traced(data) if is_traced(data) else np.asarray(data)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{parameter} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = "text" if array.dtype.kind in "SUT" else array.dtype
        raise ModelError(f"{parameter} must hold real numbers, not {kind}.")
    return array


def as_numbers(data: object, parameter: str, dtype: DTypeLike) -> Real[CheckedArray, "..."]:
    """`as_array`, with traced integers as `dtype`, so that they can be compared with floats."""
    array = as_array(data, parameter)
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(dtype) if is_traced(array) and not is_float else array


def _stack_traced(data: object) -> Array:
    """`jnp.asarray`, but with one operand for each distinct tracer and not for each list item."""
    with jax.numpy_dtype_promotion("standard"):
        if not isinstance(data, list | tuple) or not all(map(jnp.isscalar, data)):
            return jnp.asarray(data)
        tracers = {id(item): item for item in data if isinstance(item, jax.core.Tracer)}
        indices = {key: index for index, key in enumerate(tracers)}
        sources = np.array([indices.get(id(item), -1) for item in data], np.int32)
        constants: CheckedArray = np.array([0 if id(item) in tracers else item for item in data])
        dtype = jnp.result_type(*{type(x) if type(x) in (int, float) else x.dtype for x in data})
        if jnp.issubdtype(dtype, jnp.floating):
            dtype = infer_float_dtype(*data)
            constants = cast_floats(constants, dtype)
        stacked = jnp.asarray(list(tracers.values()), dtype)
        return jnp.where(sources >= 0, stacked[sources], constants.astype(dtype))


def as_indices(data: object, parameter: str) -> Int[CheckedArray, "..."]:
    """Convert integers or whole floats. A traced float that is not whole becomes -1."""
    array = as_array(data, parameter)
    indices = _convert_to_integers(array, parameter)
    if not is_traced(array) and indices is not array and np.any(indices != array):
        value = array[indices != array][0]
        raise ModelError(f"{parameter} must hold integers, but one entry is {value}.")
    return indices


def _convert_to_integers(array: Real[CheckedArray, "*N"], parameter: str) -> CheckedArray:
    """Integers that can be compared with any size, and -1 for a float that is not an index."""
    if array.dtype == bool and array.size:
        raise ModelError(f"{parameter} must hold integers, not booleans.")
    if jnp.issubdtype(array.dtype, jnp.integer):
        # JAX converts a Python size to the array's dtype, in which 256 may be 0.
        return array.astype(f"int{max(8 * array.itemsize, 32)}") if is_traced(array) else array
    xp = get_array_namespace(array)
    array = array.astype(np.float32) if array.itemsize < 4 else array
    is_whole = (array == xp.floor(array)) & (xp.abs(array) < 2.0**31)
    return xp.where(is_whole, array, -1).astype(np.int32)


def _is_in_range(indices: Int[CheckedArray, "..."], size: int) -> bool:
    return int(indices.min(initial=0)) >= 0 and int(indices.max(initial=0)) < size


def as_flags(
    data: object, shape: tuple[int, ...], parameter: str, default: bool
) -> Bool[CheckedArray, "..."]:
    """Convert booleans, or zeros and ones, of this shape. None stands for `default` everywhere."""
    if data is None:
        return np.full(shape, default)
    array = as_array(data, parameter)
    if array.shape != shape:
        raise ModelError(
            f"{parameter} must be booleans of shape {shape}, not of shape {array.shape}."
        )
    if not is_traced(array) and array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise ModelError(
            f"{parameter} must hold true or false for each entry, not indices or weights."
        )
    return array.astype(bool)


def encode_flags(flags: Bool[CheckedArray, "*N"], dtype: DTypeLike) -> Float[CheckedArray, "*N"]:
    """1 for true and -1 for false: a leaf that `jax.grad` accepts and weight decay preserves."""
    return flags.astype(dtype) * 2 - 1


def infer_float_dtype(*inputs: object) -> np.dtype:
    """The dtype to compute in: the widest among the floating arrays, or JAX's default."""
    dtypes = {x.dtype for x in inputs if hasattr(x, "dtype") and not getattr(x, "weak_type", False)}
    widths = [jnp.finfo(dtype).bits for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(widths, default=64) <= 32 else float)


def get_row_tolerance(dtype: DTypeLike, row_length: int = 1) -> float:
    """How far from 1 the sum of probabilities that were computed in `dtype` may be."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return ROW_TOLERANCE
    limits = jnp.finfo(dtype)
    error = 4 * float(limits.eps) + row_length * float(limits.smallest_subnormal)
    return min(max(ROW_TOLERANCE, error), 0.1)


def is_distribution(
    totals: Float[CheckedArray, "*N"],
    minima: Real[CheckedArray, "*N"] | float = 0,
    tolerance: float = ROW_TOLERANCE,
) -> Bool[CheckedArray, "*N"]:
    return (totals >= 1 - tolerance) & (totals <= 1 + tolerance) & (minima >= 0)


def describe_invalid_row(location: str, total: float, minimum: float) -> str:
    """The error message for probabilities with this sum and this smallest entry."""
    if not minimum >= 0:
        return f"The probabilities at {location} include {minimum:g}. Each must be from 0 to 1."
    return f"The probabilities at {location} sum to {total:g}, not to 1."


def describe_row(location: str, row: Real[np.ndarray, " K"]) -> str:
    """The error message for a concrete row that is not a distribution."""
    row = np.asarray(row, np.float64)
    with np.errstate(all="ignore"):
        return describe_invalid_row(location, row.sum(), row.min(initial=0))


def _reduce_conditions(conditions: list[Bool[Array, "..."]]) -> Bool[Array, ""]:
    """Whether all hold. Each `jnp.all` would compile to several kernels, at 13 ms each."""
    groups: dict[tuple[int, ...], list[Array]] = {}
    for condition in sorted(conditions, key=jnp.ndim, reverse=True):
        # A condition on states joins those on pairs. Only small ones are broadcast.
        matches = (s for s in groups if len(s) <= 2 and s[: condition.ndim] == condition.shape)
        shape = next(matches, condition.shape) if condition.ndim else ()
        operand = lax.broadcast_in_dim(condition, shape, range(condition.ndim))
        groups.setdefault(shape, []).append(operand)
    results = groups.pop((), [])
    for shape, operands in groups.items():
        # XLA fuses the operands of a reduction only if there are several.
        operands = operands * 2 if len(operands) == 1 else operands
        results += lax.reduce(
            operands,
            [np.True_] * len(operands),
            lambda left, right: list(map(lax.bitwise_and, left, right, strict=True)),
            range(len(shape)),
        )
    return reduce(jnp.logical_and, results)


class Checks:
    """Collects the conditions on one input.

    Attributes:
        labels: the names that error messages use for states and actions.
        from_leaves: whether the input is a model's own leaves, which were cast before.
    """

    def __init__(self, labels: Labels | None = None, from_leaves: bool = False) -> None:
        self.labels, self.from_leaves = labels, from_leaves
        self._traced_conditions: list[Bool[Array, "..."]] = []

    @property
    def valid(self) -> bool | Bool[Array, ""]:
        """The conjunction of the traced conditions, or True if there are none."""
        return _reduce_conditions(self._traced_conditions) if self._traced_conditions else True

    def require(self, condition: Bool[ArrayLike, "..."], describe: Callable[..., str]) -> None:
        """Raise `ModelError(describe(*index))` at the first false entry, or flag a traced one."""
        if is_traced(condition):
            self._traced_conditions.append(jnp.asarray(condition))
        elif not np.all(condition := np.asarray(condition)):
            index = np.unravel_index(np.argmin(condition), condition.shape)
            raise ModelError(describe(*map(int, index)))

    def format_state(self, state: int, action: int | None = None) -> str:
        """The text that identifies a state, or a state and an action, in an error message."""
        return format_state(self.labels, state, action)

    def decode_flags(self, signs: object, parameter: str) -> Bool[CheckedArray, "..."]:
        """The inverse of `encode_flags`."""
        array = as_array(signs, parameter)
        self.require(
            (array > 0) | (array < 0),
            lambda *index: (
                f"{parameter}{list(index)} is {array[index]}. It must be positive for true or "
                "negative for false."
            ),
        )
        return array > 0

    def check_indices(
        self,
        indices: Real[CheckedArray, "*N"],
        size: int,
        is_used: Bool[ArrayLike, "*#N"],
        describe: Callable[..., str],
    ) -> tuple[Int[CheckedArray, "*N"], Int[CheckedArray, "*N"]]:
        """Require used indices to be whole numbers below `size`. `describe(*index)` names one.

        Returns:
            Two int32 copies, in which invalid entries are -1 and 0. The first fails this check
            again, and the second is safe to gather with.
        """
        integers = _convert_to_integers(indices, "An array of indices")
        if not is_traced(integers) and _is_in_range(integers, size):
            copy = allocate_aligned(integers.shape, np.int32)
            np.copyto(copy, integers, casting="unsafe")
            return copy, copy
        in_range = (integers >= 0) & (integers < size)
        self.require(
            in_range | ~get_array_namespace(is_used).asarray(is_used),
            lambda *index: (
                f"{describe(*index)} is {indices[index]}, but it must be an integer from 0 to "
                f"{size - 1}."
            ),
        )
        xp, integers = get_array_namespace(integers), integers.astype(np.int32)
        return xp.where(in_range, integers, -1), xp.where(in_range, integers, 0)

    def check_rows(
        self,
        rows: Real[CheckedArray, "..."],
        is_used: Bool[ArrayLike, "*#N"],
        dtype: DTypeLike,
        describe: Callable[..., str] | None = None,
        layout: RowLayout = PADDED,
        copy: bool = True,
    ) -> CheckedRows:
        """Require each used row to be a distribution. Unused rows that are not become zeros.

        The result does not depend on `is_used`, so a batch of rewards shares one table. Without
        `copy`, traced rows are left as they are, so the unused ones must be finite.
        """
        tolerance = get_row_tolerance(rows.dtype, layout.get_max_length(rows))
        stored, totals, nonzero_count = layout.scan(rows, dtype)
        is_proper = is_distribution(totals, tolerance=tolerance)
        self.require(
            is_proper | ~get_array_namespace(is_used).asarray(is_used),
            lambda *index: describe_row(
                (describe or self.format_state)(*index),
                layout.get_row(get_concrete_values(rows), index),
            ),
        )
        if not is_traced(totals):
            if not is_proper.all():
                stored[np.broadcast_to(layout.expand(~is_proper), stored.shape)] = 0
        elif copy or tolerance > ROW_TOLERANCE:
            stored = jnp.where(layout.expand(is_proper), stored, 0)
        else:
            self.require(jnp.isfinite(totals), str)
        totals = get_array_namespace(totals).where(is_proper, totals, 1)
        checked = CheckedRows(stored, totals, totals, is_proper, nonzero_count, layout)
        if tolerance <= ROW_TOLERANCE:
            return checked
        # The stored rows must pass this check again, with the tolerance of `dtype`.
        stored_totals = get_array_namespace(totals).ones_like(totals)
        return checked._replace(stored=checked.normalize()[0], stored_totals=stored_totals)

    def normalize_rows(
        self,
        rows: Real[CheckedArray, "*N K"],
        is_used: Bool[ArrayLike, "*#N"],
        dtype: DTypeLike,
        describe: Callable[..., str] | None = None,
    ) -> tuple[Float[CheckedArray, "*N K"], Float[CheckedArray, "*N"]]:
        """The rows of `check_rows`, normalized, and their sums before that."""
        checked = self.check_rows(rows, is_used, dtype, describe)
        return checked.normalize()[0], checked.totals

    def check_rewards(
        self,
        rewards: Float[CheckedArray, "*N"],
        is_available: Bool[CheckedArray, "*N"],
        describe: Callable[..., str] | None = None,
        fill: bool = True,
    ) -> Float[CheckedArray, "*N"]:
        """Require finite rewards at available actions. With `fill`, set the others to -inf."""
        xp = get_array_namespace(rewards, is_available)
        if fill and (is_traced(is_available) or not np.all(is_available)):
            rewards = xp.where(is_available, rewards, -np.inf)
        self.require(
            xp.isfinite(rewards) | ~is_available,
            lambda *index: (
                f"The reward at {(describe or self.format_state)(*index)} is "
                f"{get_concrete_values(rewards)[index]}. It must be finite in {rewards.dtype}, or "
                "-inf for an unavailable action."
            ),
        )
        return rewards

    def require_action(self, has_action: Bool[CheckedArray, " S"]) -> None:
        self.require(
            has_action,
            lambda state: (
                f"No action is available at {self.format_state(state)}. Give it one, or mark it "
                "as terminal."
            ),
        )
