"""Convert chains on the sphere to bandpowers, through their likelihood's peak and curvature."""

from collections.abc import Sequence

import numpy as np

from skymuse.inference._almanac.posterior import SpherePosterior
from skymuse.inference._flows.reduction import MAX_DIMENSIONS
from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.bin_draws import BinDraws
from skymuse.inference._likelihood.peak import find_likelihood_peak
from skymuse.inference._likelihood.row_selection import MultipoleRanges
from skymuse.inference._likelihood.selected_chains import SelectedChains
from skymuse.inference._statistics.triangles import pack_triangle

# The chains are thinned to about this many draws per effective draw.
_DRAWS_PER_ESS = 4
# The effective sample size, summed over bins, that each element of a bin's curvature matrix needs.
_MIN_ESS_PER_ELEMENT = 20
# The correction for correlations between bins is of first order, and accurate up to this many sigma.
_MAX_COUPLING_SIGMAS = 2.0
# On a masked sky, the B modes that the prior adds take power from E, by up to a quarter of the prior's shift.
_MAX_MIXED_PRIOR_SHIFT_SIGMAS = 1.25


def chain_bandpowers(
    posterior: SpherePosterior, spectra: Sequence[str] | None = None, ranges: MultipoleRanges | None = None
) -> Bandpowers:
    """Convert chains on the sphere to bandpowers for a `Likelihood`, with the chains' prior divided out.

    For masked E modes, or for many fields, `sphere_bandpowers` is more accurate.

    Parameters
    ----------
    posterior : SpherePosterior
        A converged result of `Almanac`.
    spectra : sequence of str, optional
        All the auto and cross spectra of some components, such as ``["TT", "TE", "EE"]``. By default all but
        those of B modes. The other components are marginalised.
    ranges : (float, float) or mapping of str to (float, float), optional
        The lowest and highest multipole, which must be the same for all spectra. Bins entirely inside are
        kept.

    Returns
    -------
    Bandpowers
        The likelihood's peak and covariance, in the units of the posterior's C_l.

    Raises
    ------
    ValueError
        If the selection is invalid or has over 5000 bandpowers, the chains have not converged or are too
        short, or the bins are too narrow for the prior to be removed accurately.
    """
    chains = SelectedChains(posterior, spectra, ranges)
    bin_indices = chains.padded_bins
    spectrum_count = len(chains.pairs)
    min_ess = _MIN_ESS_PER_ELEMENT * max(spectrum_count**2 / bin_indices.size, 1)
    if chains.ess < min_ess:
        raise ValueError(
            f"an ESS of {chains.ess:.0f} is too low for these spectra, which need {min_ess:.0f}: "
            "continue sampling with a higher --min-ess"
        )
    if spectrum_count * bin_indices.size > MAX_DIMENSIONS:
        raise ValueError(
            f"at most {MAX_DIMENSIONS} bandpowers can be used, got {spectrum_count * bin_indices.size}: "
            "narrow the range, or widen the bins"
        )

    matrix_size = chains.selected_count
    stride = max(int(chains.draw_count / (_DRAWS_PER_ESS * chains.ess)), 1)
    bins = [
        BinDraws(
            np.concatenate(chains.read_signal_draws(index, stride)),
            chains.noise[index],
            matrix_size,
            chains.prior_exponent,
            chains.get_prior_scale(index),
            posterior.total_power_exponent,
        )
        for index in bin_indices
    ]
    is_selected = np.isin(bin_indices, chains.selected_bins)
    peak = find_likelihood_peak(bins, chains.padded_edges, chains.ess, is_selected)
    if peak.coupling_sigmas > _MAX_COUPLING_SIGMAS or (
        chains.has_e_b_mixing and peak.prior_shift_sigmas > _MAX_MIXED_PRIOR_SHIFT_SIGMAS
    ):
        raise ValueError(
            f"in these bins the prior shifts the spectra's amplitude by up to {peak.prior_shift_sigmas:.1f} "
            "sigma, which cannot be corrected accurately on this mask: "
            "use `skymuse sphere --outputs both`, sphere_bandpowers in Python, or fewer, wider --bins"
        )

    noise_matrices = chains.noise[bin_indices, :, None] * np.eye(len(chains.components))
    offset_matrices = chains.aliased_power[bin_indices] + noise_matrices
    offset = pack_triangle(offset_matrices[:, :matrix_size, :matrix_size]).ravel()
    return Bandpowers(
        *chains.get_row_labels(bin_indices),
        estimate=pack_triangle(peak.totals).ravel() - offset,
        covariance=peak.covariance,
        windows=chains.build_windows(bin_indices),
        offset=offset,
        matrix_size=matrix_size,
    ).select(None, chains.ranges)
