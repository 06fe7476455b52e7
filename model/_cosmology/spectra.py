"""Match CAMB's spectra of the CMB to pairs of components."""

from collections.abc import Mapping

import numpy as np

from skymuse.model._cosmology.components import GALAXY_KINDS, LENSED_KINDS, ComponentPairs


def select_cmb_pairs(pairs: ComponentPairs) -> ComponentPairs:
    """Return the pairs that have no density, shear or foreground."""
    excluded_kinds = {*GALAXY_KINDS, "foreground"}
    return {name: pair for name, pair in pairs.items() if not excluded_kinds & {each.kind for each in pair}}


def assemble_cmb_spectra(
    pairs: ComponentPairs,
    lmax: int,
    unlensed_spectra: Mapping[str, np.ndarray],
    lensed_spectra: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Return the C_l of each of `select_cmb_pairs`, with shape (lmax + 1,). Parity-odd spectra are zero.

    The arguments are keyed as in CAMB ("tt", "te"), and `unlensed_spectra` also has "pp".
    """
    ell = np.arange(lmax + 1.0)
    spectra = {}
    for name, (first, second) in select_cmb_pairs(pairs).items():
        if first.is_parity_odd != second.is_parity_odd:
            spectra[name] = np.zeros(lmax + 1)
        elif convergence_count := [first.kind, second.kind].count("convergence"):
            spectra[name] = unlensed_spectra["pp"][: lmax + 1] * (ell * (ell + 1) / 2) ** convergence_count
        else:
            cmb_spectra = lensed_spectra if first.kind in LENSED_KINDS else unlensed_spectra
            camb_key = (first.name[0] + second.name[0]).lower()
            spectra[name] = cmb_spectra["te" if camb_key == "et" else camb_key][: lmax + 1]
    return spectra
