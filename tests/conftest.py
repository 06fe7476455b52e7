import os
import sys
from pathlib import Path

# uv installs no bytecode, and container images often set this variable. Every worker and subprocess would
# then compile JAX, SciPy and the rest from source, which quadruples its import time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Most test programs take longer to optimise than to run. The lowest level but one is the fastest overall.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")

import jax
import pytest
from hypothesis import HealthCheck, settings

from skymuse.analysis.compilation_cache import enable_compilation_cache

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Share one compilation cache between test runs, xdist workers and subprocesses."""
    directory = str(config.rootpath / ".pytest_cache" / "jax")
    enable_compilation_cache(os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", directory))


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(scope="session")
def reference_data():
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the outside reference data are not in ../shared/data")
    return data_directory


@pytest.fixture(autouse=True)
def rank_promotion(request):
    """Make implicit broadcasting between ranks an error, since it hides a missing component axis."""
    is_allowed = any(map(request.node.get_closest_marker, ("allow_rank_promotion", "validation")))
    jax.config.update("jax_numpy_rank_promotion", "allow" if is_allowed else "raise")
