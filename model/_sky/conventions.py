"""Checks that fiducial spectra are in the library's conventions, for tables from files and from Python."""

import numpy as np

from skymuse.model._sky.spectra import (
    CMB,
    CROSS,
    E_MODES,
    POTENTIAL,
    convert_to_tables,
    fiducial_polarisation,
    fiducial_spectra,
)

# Half of what lensing does to the log of TT at each multipole, relative to l = 2000, as a factor.
LENSED_TAIL_RATIOS = {3500: 1.2, 4000: 1.4, 5000: 2.7}
_COMPARED_MULTIPOLES = slice(100, 2000)
_MIN_COMPARED_LMAX = 300
# A toy's spectrum is within these factors of Planck's. D_l, K^2 and the convergence's C_L are far outside.
_RATIO_RANGES = {CMB: (1e-4, 1e3), E_MODES: (1e-4, 1e3), POTENTIAL: (0, 1e3)}
# A spectrum within this factor of Planck's is that of a cosmology, so its damping tail can be compared.
_MAX_COSMOLOGY_RATIO = 2.0
# The largest D_l of a foreground at lmax, in uK^2. A table of D_l gives over a million times its value.
MAX_FOREGROUND_POWER = 1e4


def check_unlensed_tail(ratio: np.ndarray, label: str) -> None:
    """Raise a `ValueError` if TT, given as its `ratio` to Planck's by multipole, has a lensed tail."""
    reached = [ell for ell in LENSED_TAIL_RATIOS if ell < ratio.size]
    if reached and ratio[reached[-1]] > LENSED_TAIL_RATIOS[reached[-1]] * ratio[2000]:
        raise ValueError(f"{label} has the tail of a lensed spectrum: give the unlensed one")


def check_fiducial_convention(name: str, table: np.ndarray, lmax: float) -> None:
    """Raise a `ValueError` if the fiducial `table` of the component `name` cannot be its C_l."""
    if name == CROSS:  # it is bounded by TT and EE
        return
    if name not in _RATIO_RANGES:
        ell = min(int(lmax), table.size - 1)
        if (power := table[ell] * ell * (ell + 1) / (2 * np.pi)) > MAX_FOREGROUND_POWER:
            raise ValueError(
                f"the fiducial {name} implies D_l = {power:.3g} uK^2 at l = {ell}: give C_l, not D_l"
            )
        return
    planck = (convert_to_tables(fiducial_spectra()) | convert_to_tables(fiducial_polarisation()))[name]
    planck = planck[: table.size]
    ratio = table[: planck.size] / np.where(planck > 0, planck, np.inf)
    compared, (low, high) = ratio[_COMPARED_MULTIPOLES], _RATIO_RANGES[name]
    # A spectrum may be band-limited, so its amplitude is judged no further than the fit reaches.
    in_band = ratio[
        _COMPARED_MULTIPOLES.start : int(np.clip(lmax, _MIN_COMPARED_LMAX, _COMPARED_MULTIPOLES.stop))
    ]
    if in_band.size and not low <= np.median(in_band) < high:
        raise ValueError(
            f"the fiducial {name} is {np.median(in_band):.2g} times Planck's: give C_l of the CMB "
            "in uK^2 sr and of the lensing potential, not D_l or the convergence's"
        )
    if name == CMB and np.all((compared > 1 / _MAX_COSMOLOGY_RATIO) & (compared < _MAX_COSMOLOGY_RATIO)):
        check_unlensed_tail(ratio, "the fiducial TT")
