"""Samplers for a `SphereModel`, and their results."""

from skymuse.inference._almanac.posterior import SpherePosterior
from skymuse.inference._almanac.sampler import Almanac

__all__ = ["Almanac", "SpherePosterior"]
