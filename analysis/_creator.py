"""The name and version that output files record. This module must not import JAX."""

from importlib.metadata import version

CREATOR = f"skymuse {version('skymuse')}"
