"""An on-disk cache of long computations, so that an interrupted `make validate` resumes."""

import hashlib
import inspect
import pickle
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path

import jax

REPOSITORY_ROOT = Path(__file__).parents[2]
VALIDATION_DIRECTORY = REPOSITORY_ROOT / ".validation"
_SOURCE_PATTERNS = (
    "model/**/*.csv",
    "model/**/*.py",
    "inference/**/*.py",
    "analysis/**/*.py",
    "tests/support/independent.py",
)


@cache
def compute_source_hash():
    """Return a hash of the source, its data files and the versions of the numerical libraries."""
    digest = hashlib.sha256(" ".join(map(version, ("jax", "numpy", "numpyro"))).encode())
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(REPOSITORY_ROOT.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def create_cache_directory(name):
    """Return a directory in which results persist until the source changes."""
    directory = VALIDATION_DIRECTORY / f"cosmology-{compute_source_hash()[:16]}" / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def cache_on_disk(function):
    """Cache the return values of `function` by its arguments, its module's text and the source hash."""

    @wraps(function)
    def load_or_compute(*args):
        identity = compute_source_hash() + inspect.getsource(inspect.getmodule(function)) + repr(args)
        cache_key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        path = VALIDATION_DIRECTORY / f"{function.__name__}-{cache_key}.pickle"
        if not path.exists():
            VALIDATION_DIRECTORY.mkdir(exist_ok=True)
            temporary_path = path.with_suffix(".tmp")
            temporary_path.write_bytes(pickle.dumps(function(*args)))
            temporary_path.replace(path)
            jax.clear_caches()
        return pickle.loads(path.read_bytes())

    return load_or_compute
