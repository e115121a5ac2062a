import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbellman as jb

DOTTIE = 0.7390851332


def test_cosine_and_its_derivative():
    def root(theta):
        return jb.fixed_point(lambda x: theta * jnp.cos(x), 1.0).value

    value, slope = jax.value_and_grad(root)(1.0)
    np.testing.assert_allclose([value, slope], [DOTTIE, DOTTIE / (1 + np.sin(DOTTIE))], rtol=1e-9)


def test_a_small_step_is_not_a_small_error():
    result = jb.fixed_point(jnp.sin, 2.0, tol=1e-6)
    assert result.residual <= 1e-6
    assert result.value == pytest.approx(0.018, abs=5e-4)


def test_iterates():
    np.testing.assert_allclose(jb.iterates(jnp.sin, 2.0, 2), [2, np.sin(2), np.sin(np.sin(2))])


def test_a_pytree_with_a_member_that_fails():
    def solve(rate):
        halve = lambda x: {"a": rate * x["a"] + 1, "b": x["b"] / 2 + x["a"]}  # noqa: E731
        return jb.fixed_point(halve, {"a": 0, "b": jnp.zeros(2)}, max_iterations=200)

    result = jax.vmap(solve)(jnp.array([0.5, 2.0]))
    np.testing.assert_array_equal(result.converged, [True, False])
    np.testing.assert_allclose(result.value["b"], [[4, 4], [np.nan, np.nan]])
    with pytest.raises(jb.ConvergenceError, match="max_iterations"):
        solve(2.0)
