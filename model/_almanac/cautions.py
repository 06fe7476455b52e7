"""Checks of the maps against their stated noise, and warnings about small footprints and aliasing."""

from collections.abc import Sequence

import numpy as np

from skymuse.model._almanac.maps import SphereMap
from skymuse.model._almanac.modes import count_modes
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.small_scales import ScaleSeparation

# A power deficit is reported if it exceeds both this many standard errors and this fraction of the noise.
_DEFICIT_SIGNIFICANCE = 5.0
_MAX_RELATIVE_DEFICIT = 0.1
_MIN_WHITENED_RMS = 0.5


def check_noise_level(sky: SphereMap, data: np.ndarray) -> None:
    """Raise `ValueError` if the noise rms is far above the map's. `data` is `sky` divided by its noise."""
    rms = np.sqrt(np.vdot(data, data) / (len(data) * np.count_nonzero(sky.is_observed)))
    if rms < _MIN_WHITENED_RMS:
        raise ValueError(
            f"the noise given for the {sky.kind} is {1 / max(rms, 1e-30):.3g} times the whole map's rms: "
            "give the rms of one pixel, in the map's own unit"
        )


def list_noise_cautions(
    maps: Sequence[SphereMap], observation: SphereObservation, pseudo_spectra: np.ndarray
) -> list[str]:
    """Return a caution for each map whose highest multipoles have less power than its stated noise."""
    first_ell = 2 * len(pseudo_spectra) // 3
    mode_counts = count_modes(len(pseudo_spectra))[first_ell:]
    auto_spectra = np.diagonal(pseudo_spectra[first_ell:], axis1=1, axis2=2)
    relative_excess = mode_counts @ auto_spectra * observation.precision / mode_counts.sum()
    cautions = []
    for sky, components in zip(maps, observation.component_slices, strict=True):
        error = np.sqrt(2 / (mode_counts.sum() * observation.sky_fraction[components][0]))
        deficit = -relative_excess[components].min()
        if deficit > max(_MAX_RELATIVE_DEFICIT, _DEFICIT_SIGNIFICANCE * error):
            cautions.append(
                f"The {sky.kind} has only {1 - deficit:.0%} of the power that its stated noise would give "
                f"above l = {first_ell}. Spectra will be biased low where the noise is significant."
            )
    return cautions


def list_footprint_cautions(observation: SphereObservation, edges: np.ndarray, q: float | None) -> list[str]:
    """Return a caution if a bin has so few observed modes that the prior dominates its upper tail."""
    critical_count = 2 * (observation.component_count + (q or 0))
    upper_edges = edges[1:][np.diff(edges**2) * np.min(observation.sky_fraction) <= critical_count]
    if not upper_edges.size:
        return []
    return [
        f"Up to l = {upper_edges[-1] - 1} a bin has under {critical_count:g} observed modes, so the prior "
        "can bias those spectra upwards. Wider bins avoid that."
    ]


def describe_aliasing(
    observation: SphereObservation,
    separation: ScaleSeparation,
    aliased_fraction: np.ndarray,
    edges: np.ndarray,
) -> str:
    """Return a caution that gives the aliasing correction of the last bin, in units of that bin's error."""
    lmax = edges[-1] - 1
    mode_counts = (edges[-1] ** 2 - edges[-2] ** 2) * observation.sky_fraction
    errors = (np.diag(separation.spectra[lmax]) + 1 / observation.precision) * np.sqrt(2 / mode_counts)
    subtracted = np.diag(separation.aliased_power) * aliased_fraction[lmax] / errors
    unresolved = np.diag(separation.unresolved_power) / errors
    return (
        "The maps have power beyond their pixels' resolution. The aliased power is subtracted: "
        f"{subtracted.max():.2f} sigma at l = {lmax}, with an error of up to half that, which the intervals "
        "exclude. If instead the noise was understated, that spectrum is "
        f"{np.max(unresolved - subtracted):.2f} sigma high."
    )
