"""XLA's undocumented kernel attributes are set only on the JAX releases that were tested."""

import jax
import jax.numpy as jnp
import pytest

from jaxbellman._backend.kernels import run_as_kernel


@pytest.mark.parametrize(("version", "is_set"), [((0, 11, 2), False), ((0, 12, 2), True)])
def test_kernel_attributes_depend_on_the_release(monkeypatch, version, is_set):
    monkeypatch.setattr(jax, "__version_info__", version)
    text = jax.jit(lambda x: run_as_kernel(jnp.sin, x)).lower(1.0).as_text()
    assert ("xla_cpu_small_call" in text) == is_set
