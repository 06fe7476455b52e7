"""The skies that a study fits, and their simulation on the flat sky."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from scipy.ndimage import binary_erosion

from skymuse.analysis._holes import mask_random_hole
from skymuse.analysis._ilc.bands import Bands
from skymuse.analysis._ilc.masks import compute_cluster_radii
from skymuse.analysis._ilc.weights import Combiner, compute_bandpass_lmax
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.study.settings import StudySettings
from skymuse.model import (
    FlatSky,
    ForegroundComponent,
    Foregrounds,
    Instrument,
    LensingModel,
    MapResponse,
    MultiBandModel,
    NonGaussianSky,
    SkyFields,
    Spectra,
    fiducial_spectra,
)
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._foregrounds.simulator import sample_correlated_sky
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._geometry.mode_matrices import factorise_matrices

__all__ = ["FlatSkies", "SkyGroup", "SkySet"]

# `skymuse patches` masks every pixel that a hole overlaps, which adds this much to the hole's radius.
_HOLE_MARGIN_PIXELS = 0.6
# Below this multipole 1/f noise is constant, since it would otherwise outweigh the CMB by 10^8.
_MIN_NOISE_MULTIPOLE = 20
# A NumPyro function that returns the map of the lensed CMB and the modes of the foregrounds.
_PartSampler = Callable[[SkyFields, Spectra], tuple[Array, Array]]


class SkyGroup(NamedTuple):
    """Skies that share a mask.

    Attributes
    ----------
    keep : numpy.ndarray, shape (rows, columns)
        The mask, which is true for the pixels to fit.
    size : int
        The number of skies.
    maps : callable
        A function from a sky's index to its two maps in uK, of shape (2, ..., rows, columns). The first has
        Gaussian foregrounds and the second non-Gaussian ones, with the same CMB and noise.
    """

    keep: np.ndarray
    size: int
    maps: Callable[[int], Array | np.ndarray]


class SkySet(NamedTuple):
    """The skies of a study, for one choice of masking thresholds and ILC weights.

    Attributes
    ----------
    grid : FlatSky
        The pixels of every map.
    response : MapResponse
        The ILC's transfer function, weights, noise and residual foreground.
    truth : Spectra
        The skies' unlensed temperature and lensing spectra.
    contamination : numpy.ndarray, shape (bands, multipoles)
        Each band's beam-deconvolved C_l of foreground plus noise, in uK^2 sr.
    groups : list of SkyGroup
        The skies, grouped by their mask.
    distortion : numpy.ndarray or None
        The distortion of the projection, as `LensingModel` takes it, for maps cut from the sphere.
    band_options : dict or None
        If the maps are those of separate bands, the arguments of `MultiBandModel` that describe them.
    """

    grid: FlatSky
    response: MapResponse
    truth: Spectra
    contamination: np.ndarray
    groups: list[SkyGroup]
    distortion: np.ndarray | None = None
    band_options: dict[str, Any] | None = None


class FlatSkies:
    """A simulator of flat ILC maps, with the foregrounds of `Foregrounds`.

    Sources and clusters above the masking thresholds are omitted from every sky. One random mask has the
    holes that they would need.

    Parameters
    ----------
    settings : StudySettings
        The size and number of the skies, their seed, and the scale factors of their foregrounds.

    Raises
    ------
    ValueError
        If ``settings.ilc`` has beams without frequencies or noise, or a bandpass that the pixels cannot
        resolve.

    Examples
    --------
    >>> settings = StudySettings(side=64, skies=10)
    >>> (group,) = FlatSkies(settings)(settings.ilc).groups
    >>> group.size, group.keep.shape
    (10, (64, 64))
    """

    def __init__(self, settings: StudySettings) -> None:
        self._settings = settings
        self._grid = FlatSky((settings.side, settings.side), settings.patches.pixel_arcmin)
        self._build_combiner(settings.ilc)  # validates the settings before any work is done

    def __call__(self, ilc: IlcSettings) -> SkySet:
        """Prepare the skies for one choice of masking thresholds and ILC weights.

        Parameters
        ----------
        ilc : IlcSettings
            The bands, the flux and mass cuts, and the components to null.

        Returns
        -------
        SkySet
            One group of skies, each of which is simulated on demand.
        """
        settings = self._settings
        combiner = self._build_combiner(ilc)
        bands, foregrounds = combiner.bands, self._build_foregrounds(ilc, combiner.bands)
        assert bands.noise is not None
        foreground_spectra = foregrounds.compute_spectra()[..., : combiner.window.size]
        response = combiner.fit_foreground_spectra(foreground_spectra).response
        model = response.model(self._grid, lmin=settings.lmin, lmax=min(settings.lmax))
        sky = NonGaussianSky(foregrounds, response.weights)
        contamination = (foreground_spectra + combiner.deconvolve_beams(bands.noise)).diagonal().T
        group = SkyGroup(self._draw_mask(ilc), settings.skies, self._compile_pairs(model, sky.sample_parts))
        return SkySet(self._grid, response, fiducial_spectra(), contamination, [group])

    def observe_bands(self, ilc: IlcSettings) -> SkySet:
        """Prepare skies whose maps are those of the separate bands.

        Parameters
        ----------
        ilc : IlcSettings
            The bands, and the flux and mass cuts.

        Returns
        -------
        SkySet
            That of the ILC, but with `band_options`, and with maps of shape (2, bands, rows, columns).
        """
        skies, bands = self(ilc), self._build_combiner(ilc).bands
        foregrounds = self._build_foregrounds(ilc, bands)
        options = _build_band_options(bands)
        # These components have the foregrounds' spectra, which set the power that the pixels alias.
        roots = factorise_matrices(foregrounds.compute_spectra())
        components = [
            ForegroundComponent(f"BAND_{index}", column[index] ** 2, scaling=column / column[index])
            for index, column in enumerate(roots.swapaxes(0, 1))
        ]
        model = MultiBandModel(
            self._grid,
            foregrounds=False,
            components=components,
            gain_std=np.zeros(len(roots)),
            lmin=self._settings.lmin,
            lmax=min(self._settings.lmax),
            **options,
        )
        maps = self._compile_pairs(model, partial(sample_correlated_sky, foregrounds))
        return skies._replace(groups=[skies.groups[0]._replace(maps=maps)], band_options=options)

    def _compile_pairs(self, model: LensingModel, sample_parts: _PartSampler) -> Callable[[int], Array]:
        """Return the function `SkyGroup.maps` of `model`, for a sky with these parts."""

        def simulate_maps(index: int) -> Array:
            key = jax.random.fold_in(jax.random.key(self._settings.seed), index)

            def simulate_variant(is_gaussian: Array) -> Array:
                return model.with_sky(_GaussianisableSky(sample_parts, is_gaussian)).draw(key, {})["data"]

            # The key is not batched, so the CMB and the noise are computed once for both maps.
            return jax.vmap(simulate_variant)(jnp.array([True, False]))

        return jit_deterministic(simulate_maps)

    def _build_foregrounds(self, ilc: IlcSettings, bands: Bands) -> Foregrounds:
        """Return the foregrounds in `bands`, without the objects above the cuts in `ilc`."""
        assert bands.frequencies_ghz is not None
        factors = self._settings.stand_in.model_dump()
        return Foregrounds(bands.frequencies_ghz, ilc.flux_cut_mjy, ilc.mass_cut_msun, **factors)

    def _build_combiner(self, ilc: IlcSettings) -> Combiner:
        """Return the ILC of the bands in `ilc`, which are those of SPT-3G if it has no beams."""
        if not (ilc.beam_arcmin or ilc.beam_files):
            ilc = ilc.model_copy(update={"instrument": "spt3g"})
        if not (ilc.frequencies_ghz or ilc.instrument):
            raise ValueError("ilc.frequencies_ghz is required with ilc.beam_arcmin or ilc.beam_files")
        lmax = compute_bandpass_lmax(ilc)
        bands = Bands.from_settings(ilc, lmax)
        if bands.noise is None:
            raise ValueError(
                "ilc.noise_uk_arcmin or ilc.noise_spectra is required with ilc.beam_arcmin or ilc.beam_files"
            )
        if lmax > self._grid.nyquist:
            raise ValueError(
                f"ilc.bandpass extends to l = {lmax}, above the pixels' Nyquist multipole "
                f"{self._grid.nyquist:.0f}: lower ilc.bandpass or patches.pixel_arcmin"
            )
        return Combiner(ilc, bands, np.ones(lmax + 1))

    def _draw_mask(self, ilc: IlcSettings) -> np.ndarray:
        """Return a mask with a randomly positioned hole for each object above the thresholds in `ilc`."""
        grid = self._grid
        rng = np.random.default_rng(self._settings.seed)
        mask = np.ones(grid.shape)
        unmasked_foregrounds = Foregrounds(
            flux_cut_mjy=np.inf, mass_cut_msun=np.inf, **self._settings.stand_in.model_dump()
        )
        for population in unmasked_foregrounds.populations.values():
            columns = population.columns
            if "mass" in columns:
                is_masked = columns["mass"] >= ilc.mass_cut_msun
                radii_arcmin = compute_cluster_radii(ilc, columns["mass"], columns["redshift"]) / ARCMIN
            else:
                is_masked = columns["flux_mjy"] >= ilc.flux_cut_mjy
                radii_arcmin = np.full(is_masked.size, ilc.source_radius_arcmin)
            hole_counts = rng.poisson(np.where(is_masked, population.per_steradian * grid.area, 0))
            for radius_arcmin in np.repeat(radii_arcmin, hole_counts):
                mask_random_hole(mask, grid, rng, radius_arcmin + _HOLE_MARGIN_PIXELS * grid.pixel_arcmin[0])
        # `skymuse patches` also masks the neighbours of each masked pixel.
        return binary_erosion(mask, border_value=1)


def _build_band_options(bands: Bands) -> dict[str, Any]:
    """Return the instruments of `bands` and their noise correlation, as `MultiBandModel` takes them."""
    assert bands.frequencies_ghz is not None and bands.noise is not None
    covariance = bands.noise[..., np.maximum(np.arange(bands.noise.shape[-1]), _MIN_NOISE_MULTIPOLE)]
    noise = covariance.diagonal().T
    instruments = [
        Instrument(noise_cl=spectrum, beam_table=beam, frequency_ghz=frequency)
        for spectrum, beam, frequency in zip(noise, bands.beams, bands.frequencies_ghz, strict=True)
    ]
    scales = np.sqrt(noise[:, None] * noise[None])
    uncorrelated = np.eye(len(noise))[:, :, None] * np.ones_like(scales)
    correlation = np.divide(covariance, scales, out=uncorrelated, where=scales > 0)
    return {"instrument": instruments, "noise_correlation": correlation}


@dataclass(frozen=True)
class _GaussianisableSky:
    """The `sky` function of a non-Gaussian sky, with a Gaussianised foreground if `is_gaussian`."""

    sample_parts: _PartSampler
    is_gaussian: Array

    def __call__(self, fields: SkyFields, spectra: Spectra) -> Array:
        grid = fields.grid
        lensed_cmb, modes = self.sample_parts(fields, spectra)
        key = numpyro.prng_key()
        assert key is not None
        # Random phases preserve each mode's power, and remove all higher-order correlations.
        phases = jnp.sign(grid.to_modes(jax.random.normal(key, grid.shape)))
        if modes.ndim == phases.ndim:
            gaussian_modes = jnp.abs(modes) * phases
        else:
            # One phase for all bands preserves their cross-spectra too.
            gaussian_modes, lensed_cmb = modes * phases[None], lensed_cmb[None]
        return lensed_cmb + grid.to_map(jnp.where(self.is_gaussian, gaussian_modes, modes))
