import os
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import pytest

# Test processes share a GPU, so none may take most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# These modules check rounding, or run for long, so they get the machine code that users get.
OPTIMISED_MODULES = {
    *("accuracy", "average", "bounds", "convergence", "learning_experiments", "problems"),
    *("summation", "trust", "undiscounted"),
}


def pytest_configure(config):
    """Compilation takes most of the time, so the workers of one run share a cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


@pytest.fixture(autouse=True, scope="module")
def select_optimisation_level(request):
    is_optimised = request.path.stem.removeprefix("test_") in OPTIMISED_MODULES
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    if is_optimised:
        jax.clear_caches()


@pytest.fixture
def standard_promotion():
    """For code that users write, such as the manual's examples, and for other libraries."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def count_compilations(caplog):
    """A function that calls its argument, and returns the number of programs compiled meanwhile."""

    def count(function):
        caplog.clear()
        with jax.log_compiles():
            function()
        return sum(record.getMessage().startswith("Compiling") for record in caplog.records)

    return count


@pytest.fixture(scope="session")
def data():
    """The directory of external data."""
    directory = os.environ.get("JAXBELLMAN_TEST_DATA")
    if not directory:
        pytest.skip("JAXBELLMAN_TEST_DATA does not name the directory of external data")
    return Path(directory)
