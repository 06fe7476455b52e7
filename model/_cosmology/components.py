"""The fields that a theory spectrum correlates."""

from collections.abc import Mapping
from typing import NamedTuple

GALAXY_KINDS = ("shear", "density")
# A lensing fit needs unlensed CMB spectra, and a result on the sphere needs lensed ones.
# The kinds of CMB lensing are the potential, and a map of the convergence.
CMB_LENSING_KINDS = ("lensing", "convergence")
UNLENSED_KINDS = ("unlensed", *CMB_LENSING_KINDS)
LENSED_KINDS = ("temperature", "polarisation")


class Component(NamedTuple):
    """One of the two fields that a spectrum correlates.

    Attributes
    ----------
    name : str
        Its label in the names of spectra, such as "T", "P" or "E1". That of a B mode starts with "B".
    kind : str
        That of a `SphereMap`: "temperature", "polarisation", "shear", "density" or "convergence" (of
        the CMB). For a lensing fit: "unlensed" (T, E or B), "lensing" (the potential) or "foreground".

    Examples
    --------
    >>> Component("B1", "shear").is_parity_odd
    True
    """

    name: str
    kind: str

    @property
    def is_parity_odd(self) -> bool:
        """Whether it is a B mode."""
        return self.name.startswith("B")

    @property
    def is_in_cmb_map(self) -> bool:
        """Whether it is observed through the CMB instrument's beam and calibration."""
        return self.kind not in (*GALAXY_KINDS, *CMB_LENSING_KINDS)


# Only tensor modes give B modes before lensing.
PRIMORDIAL_B = Component("B", "unlensed")

# The two components of each spectrum, by the spectrum's name.
type ComponentPairs = Mapping[str, tuple[Component, Component]]


def list_components(pairs: ComponentPairs) -> list[Component]:
    """Return the distinct components in `pairs`, in order of first appearance."""
    return list(dict.fromkeys(component for pair in pairs.values() for component in pair))


def get_field_name(component: Component) -> str:
    """Return the name under which a galaxy field has its redshifts and gain: for shear, its E mode's."""
    return component.name.replace("B", "E")
