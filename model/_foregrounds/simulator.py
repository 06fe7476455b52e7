"""The non-Gaussian foregrounds as the `sky` of a lensing model."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from skymuse.model._core import sites
from skymuse.model._core.arguments import convert_fields
from skymuse.model._foregrounds.extragalactic import ELL, Foregrounds
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._sky.fields import SkyFields
from skymuse.model._sky.spectra import Spectra, interpolate_spectrum

# The kinds of emission that each parameter scales.
STRENGTH_SITES = {"log_clusters": ("tsz",), "log_sources": ("radio", "dusty")}
_DIFFERENCE_STEP = 0.1
# The halos' convergence is scaled down wherever it would exceed this fraction of the model's lensing power.
_MAX_HALO_FRACTION = 0.9


@convert_fields
@dataclass(frozen=True, eq=False)
class NonGaussianSky:
    """A `sky` for a `LensingModel`: lensed T plus the ILC of `foregrounds`, whose halos are part of phi.

    Phi and the foreground are rescaled to the model's spectra, so `foregrounds` sets only their higher
    moments. This sky can be simulated, but has no density.

    Parameters
    ----------
    foregrounds : Foregrounds
        The emission in each band.
    weights : array_like, shape (bands, multipoles)
        The ILC weights, by multipole from 0. The last column extends to all higher multipoles.
    prior_width : float, optional
        The standard deviation of the normal priors on the sites ``log_clusters`` and ``log_sources``, which
        scale the tSZ and the point sources. By default there are no such sites.
    """

    foregrounds: Foregrounds
    weights: np.ndarray
    prior_width: float | None = None

    def __call__(self, fields: SkyFields, spectra: Spectra) -> Array:
        """Sample the sky as `sample_parts` does, and return the map of the parts' sum, in uK."""
        lensed, foreground = self.sample_parts(fields, spectra)
        return lensed + fields.grid.to_map(foreground)

    def sample_parts(self, fields: SkyFields, spectra: Spectra) -> tuple[Array, Array]:
        """Sample the CMB and the foreground, as part of a NumPyro model.

        Parameters
        ----------
        fields : SkyFields
            The model's fields, which must include a foreground.
        spectra : Spectra
            Their spectra.

        Returns
        -------
        lensed : jax.Array, shape fields.grid.shape
            The map of lensed T, in uK.
        foreground : jax.Array, shape fields.grid.ell.shape
            The modes of the foreground, in uK.

        Raises
        ------
        ValueError
            If the model has no foreground.
        """
        if fields.fg is None:
            raise ValueError("NonGaussianSky needs a model with foregrounds=True")
        grid = fields.grid
        weights = self.weights[None]
        strengths = self._sample_strengths()
        lensed, emission = sample_correlated_sky(self.foregrounds, fields, spectra, weights, strengths)
        drawn_power = self.foregrounds.compute_spectra(weights, strengths)[0, 0]
        rescaling = interpolate_spectrum(
            jnp.sqrt(interpolate_spectrum(cast_to_default_dtype(spectra.fg), ELL[2:]) / drawn_power[2:]),
            np.maximum(grid.ell - 2, 0),
        )
        foreground = rescaling * emission[0]
        numpyro.deterministic("g", fields.fg.from_modes(foreground))
        return lensed, foreground

    def _sample_strengths(self) -> dict[str, Array]:
        """Sample `STRENGTH_SITES` if they have a prior, and return the factor on each kind of emission."""
        strengths: dict[str, Array] = {}
        if self.prior_width is not None:
            with sites.mark_parameters():
                for name, kinds in STRENGTH_SITES.items():
                    prior = dist.Normal(0, self.prior_width)
                    log_strength = numpyro.sample(name, prior, infer={"step": _DIFFERENCE_STEP})
                    strengths |= dict.fromkeys(kinds, jnp.exp(log_strength))
        return strengths


def sample_correlated_sky(
    foregrounds: Foregrounds,
    fields: SkyFields,
    spectra: Spectra,
    weights: np.ndarray | None = None,
    strengths: Mapping[str, Array] | None = None,
) -> tuple[Array, Array]:
    """Sample the map of lensed T, and the modes of each output of `Foregrounds.draw`, both in uK."""
    grid = fields.grid
    temperature = fields.tt.sample("T", spectra.tt)
    phi_std = fields.pp.compute_std(spectra.pp)
    # The objects trace the whitened phi, so their positions do not depend on the amplitudes.
    white_phi = numpyro.sample("gaussian_phi", dist.Normal().expand(phi_std.shape).to_event(1))
    white_kappa = fields.pp.to_white_modes(white_phi) / grid.pixel_area**0.5
    sky = foregrounds.draw(numpyro.prng_key(), grid, white_kappa, weights, strengths)

    halo_power = interpolate_spectrum(foregrounds.halo_kappa_spectrum, grid.ell)
    total_power = fields.pp.reference_rms**2 * grid.pixel_area * grid.ell**4 / 4
    total_power = np.maximum(total_power, halo_power / _MAX_HALO_FRACTION) + 1e-30
    white_total = (
        cast_to_default_dtype(np.sqrt(1 - halo_power / total_power)) * white_kappa
        + cast_to_default_dtype(total_power**-0.5) * sky.halo_kappa
    )
    phi = phi_std * fields.pp.from_white_modes(white_total * grid.pixel_area**0.5)
    numpyro.deterministic("phi", phi)
    return fields.lens(temperature, fields.pp.to_map(phi)), sky.emission
