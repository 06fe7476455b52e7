"""The number counts of radio and dusty galaxies at 150 GHz."""

import numpy as np

# Flux in mJy against S^2.5 dN/dS in Jy^1.5 / sr, read from Lagache et al. (2020) and, at 143 GHz,
# from Bethermin et al. (2012).
_EUCLIDEAN_COUNTS = {
    "radio": (
        [0.0215, 0.215, 1.0, 4.64, 21.5, 100, 464, 1000, 2150, 10_000],
        [0.0544, 0.279, 0.736, 1.67, 3.14, 5.86, 11.3, 14.4, 16.5, 13.0],
    ),
    "dusty": (
        [0.01, 0.0215, 0.0464, 0.1, 0.215, 0.464, 1.0, 2.15, 4.64, 21.5, 46.4, 100, 215],
        [2.71, 7.0, 14.4, 22.2, 24.3, 17.3, 7.12, 1.82, 0.577, 0.157, 0.0623, 0.0124, 0.00109],
    ),
}
_BINS_PER_DECADE = 100


def compute_number_counts(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the fluxes of narrow bins in mJy, and the count of "radio" or "dusty" sources per sr in each."""
    knots, euclidean = np.log10(_EUCLIDEAN_COUNTS[kind])
    log_fluxes = np.arange(knots[0], knots[-1], 1 / _BINS_PER_DECADE) + 0.5 / _BINS_PER_DECADE
    per_log_flux = 10 ** (np.interp(log_fluxes, knots, euclidean) - 1.5 * (log_fluxes - 3))
    return 10**log_fluxes, per_log_flux * np.log(10) / _BINS_PER_DECADE
