"""Serial kernels that run on the CPU in float64, whatever JAX's platform and precision are."""

from collections.abc import Callable
from functools import cache, partial, wraps

import jax
import numpy as np
from jax import Array, lax
from jaxlib import xla_client
from jaxtyping import Int, Shaped

from jaxbellman._backend.kernels import read_entry, run_as_kernel
from jaxbellman.errors import ModelError

_MIN_PADDED_SIZE = 1024


def get_host_device() -> jax.Device:
    """A CPU device. If `JAX_PLATFORMS` excludes the CPU, it belongs to a private client."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return _create_private_device()


@cache
def _create_private_device() -> jax.Device:
    return xla_client.make_cpu_client().local_devices()[0]  # type: ignore[attr-defined]


def compile_for_host[**P](function: Callable[P, Array]) -> Callable[..., np.ndarray]:
    """Compile a serial loop as one CPU kernel, which takes and returns NumPy arrays.

    A step may read an array only after writing to it, or to compute what it writes. Otherwise XLA
    copies the array at every step. A call cannot be interrupted, so its work must be bounded.
    """
    compiled = jax.jit(partial(run_as_kernel, function))

    @wraps(function)
    def call(*arguments: object) -> np.ndarray:
        with jax.default_device(get_host_device()), jax.enable_x64(True):
            return np.asarray(compiled(*arguments))

    return call


def pad_array(array: Shaped[np.ndarray, " N"]) -> Shaped[np.ndarray, " M"]:
    """The array as float64 or int32, padded with zeros to a power of two M > N.

    Few distinct shapes are then compiled.
    """
    if array.size >= 2**31 - 2:
        raise ModelError(f"Graph analysis supports fewer than 2**31 entries, not {array.size}.")
    size = max(_MIN_PADDED_SIZE, 1 << array.size.bit_length())
    padded = np.zeros(size, np.float64 if array.dtype.kind == "f" else np.int32)
    padded[: array.size] = array
    return padded


def loop_over_segment[State](
    offsets: Int[Array, " N"],
    segment: Int[Array, ""],
    body: Callable[[Array, State], State],
    state: State,
) -> State:
    """Inside a kernel, fold `body` over `range(offsets[segment], offsets[segment + 1])`."""
    return lax.fori_loop(
        read_entry(offsets, segment), read_entry(offsets, segment + 1), body, state
    )
