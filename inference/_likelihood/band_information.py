"""How the foregrounds and gains of several bands act on their compressed map, for the fit's windows.

The fit is that of one map whose foreground is the bands' residual. The differences of the bands add
information on that residual, which does not depend on the CMB's spectra. Everything here is isotropic.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._likelihood.fitted_sites import FittedSites
from skymuse.model import MultiBandModel
from skymuse.model._sky.spectra import interpolate_spectrum

# The residual's derivatives are relative to it, so it is at least this fraction of the map's variance.
_MIN_RESIDUAL_FRACTION = 1e-6


class BandInformation(NamedTuple):
    """The linear response of the compressed temperature to the parameters of the foregrounds and gains.

    Attributes
    ----------
    names, point, prior_precision
        The parameters, their values at the expansion point, and minus the Hessian of their log prior.
    residual : numpy.ndarray, shape (multipoles,)
        The C_l that the foregrounds add to the compressed map, before its beam.
    residual_derivatives, cmb_derivatives : numpy.ndarray, shape (parameters, multipoles)
        The relative derivatives of that, and of the CMB's power in the compressed map.
    extra_information : numpy.ndarray, shape (parameters, parameters)
        The Fisher matrix of the bands on the whole box, minus that of the compressed map.
    """

    names: list[str]
    point: np.ndarray
    prior_precision: np.ndarray
    residual: np.ndarray
    residual_derivatives: np.ndarray
    cmb_derivatives: np.ndarray
    extra_information: np.ndarray


def compute_band_information(
    model: MultiBandModel, expansion_point: Mapping[str, float] | None, cmb_spectrum: np.ndarray
) -> BandInformation:
    """Linearise the bands' temperature about `expansion_point`, where the CMB's C_l is `cmb_spectrum`."""
    bands, box, ell = model.bands, model.bands.box, np.arange(cmb_spectrum.size)

    def sample_tables() -> tuple[Array, Array]:
        spectra = jnp.asarray(model._sample_emission().compute_band_spectra(bands.count), float)
        interpolate = jnp.vectorize(lambda table: interpolate_spectrum(table, ell), signature="(a)->(b)")
        return interpolate(spectra), model._sample_gains()["T"]

    sites = FittedSites(sample_tables, expansion_point)

    @jax.jit
    def differentiate_tables(point: Array) -> tuple[tuple[Array, ...], ...]:
        tables, apply_jacobian = jax.linearize(lambda point: sites.evaluate_program(point)[0], point)
        return tables, jax.lax.map(apply_jacobian, jnp.eye(point.size))

    (spectra, gains), (spectra_changes, gain_changes) = jax.tree.map(
        lambda each: np.asarray(each, float), differentiate_tables(jnp.asarray(sites.point, float))
    )

    # Below, the last axis is that of the annuli that hold modes, and powers are C_l as observed.
    is_used = model.observation.band * bands.selections.min(axis=0) > 0
    annuli, indices = np.unique(np.rint(box.ell[is_used]).astype(int), return_inverse=True)
    multiplicity = np.broadcast_to(box.multiplicity, is_used.shape)[is_used]
    mode_counts = np.bincount(indices, multiplicity)

    def average_over_angle(values: np.ndarray) -> np.ndarray:
        sums = np.apply_along_axis(
            lambda row: np.bincount(indices, multiplicity * row), -1, values[..., is_used]
        )
        return sums / mode_counts

    transfers = average_over_angle(bands.transfers)
    responses, response_changes = gains[:, None] * transfers, gain_changes[..., None] * transfers
    outer = np.einsum("al,bl->lab", responses, responses)
    outer_changes = np.einsum("pal,bl->plab", response_changes, responses)
    outer_changes += outer_changes.mT
    emitted, cmb = spectra[..., annuli].T, cmb_spectrum[annuli, None, None]
    covariance = outer * emitted + average_over_angle(bands.noise["T"]).T * box.pixel_area
    emission_changes = outer_changes * emitted + outer * np.moveaxis(spectra_changes[..., annuli], -1, 1)
    filtered = np.linalg.solve(covariance, responses.T[..., None])[..., 0]
    variance = 1 / np.sum(filtered * responses.T, axis=1)
    weights = filtered * variance[:, None]
    cmb_changes, residual_changes = (
        np.einsum("la,plab,lb->pl", weights, each, weights) for each in (outer_changes, emission_changes)
    )

    total = cmb_spectrum[annuli] + variance
    whitened = np.linalg.solve(covariance + outer * cmb, emission_changes + outer_changes * cmb)
    compressed = (residual_changes + cmb_changes * cmb_spectrum[annuli]) / total
    information = np.einsum("plab,qlba,l->pq", whitened, whitened, mode_counts, optimize=True)
    information -= compressed * mode_counts @ compressed.T

    noise = model.observation.basis.select_field(model.observation.noise, "T") * box.pixel_area
    residual = variance - average_over_angle(noise) / transfers[model.reference_index] ** 2
    residual = np.maximum(residual, _MIN_RESIDUAL_FRACTION * total)

    def tabulate(values: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda row: np.interp(ell, annuli, row), -1, values)

    return BandInformation(
        sites.names,
        sites.point,
        np.asarray(jax.jit(sites.compute_prior_precision)(jnp.asarray(sites.point, float)), float),
        tabulate(residual),
        tabulate(residual_changes / residual),
        tabulate(cmb_changes),
        information / 2,
    )
