"""Almanac: spin-0 and spin-2 fields on the sphere, with all their spectra."""

from skymuse.model._almanac.maps import SphereMap, shear_noise
from skymuse.model._almanac.sphere_model import SphereModel

__all__ = ["SphereMap", "SphereModel", "shear_noise"]
