"""The platform is that of the lowering, not that of the host that traces."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb
from jaxbellman._backend.platform import Platform, dispatch_by_platform
from tests import forms


def lower(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_each_platform_is_traced_only_when_it_is_lowered():
    traced = []

    def shift(platform, x):
        traced.append(platform)
        return x + (1234.0 if platform is Platform.CPU else 5678.0)

    batch = jax.vmap(lambda x: dispatch_by_platform(shift, x))
    jax.jit(batch)(jnp.zeros(3))
    assert len(set(traced)) == 1
    assert "1.234" in lower(batch, "cpu", jnp.zeros(3))
    text = lower(batch, "cuda", jnp.zeros(3))
    assert "5.678" in text and "1.234" not in text


@pytest.mark.parametrize("form", [forms.dense, forms.sparse, forms.factored])
def test_float32_batch_gradient_lowers_for_cuda_in_full_precision(form):
    transitions, rewards = (np.float32(x) for x in forms.generate_factored_model(0, size=128))

    def compute_value(rewards):
        return jb.solve(form(transitions, rewards), 0.99, temperature=0.5).values[0]

    text = lower(jax.vmap(jax.grad(compute_value)), "cuda", np.stack([rewards] * 2))
    products = re.findall(r"dot_general.*f32>", text)
    assert all("HIGHEST" in product for product in products)
    assert products or form is forms.sparse
    assert "xla_cpu" not in text and "callback" not in text and "lapack" not in text
