"""Gaussian fields as vectors of real Hartley coefficients, and their sum through lensing."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_arguments
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.ring_grid import RingGrid, pack_modes, unpack_modes
from skymuse.model._lensing import LensingMethod, lens
from skymuse.model._lensing.operators import build_lens
from skymuse.model._sky.components import Components, build_stokes_basis, sum_by_lensing
from skymuse.model._sky.spectra import (
    CMB,
    CROSS,
    E_MODES,
    FOREGROUND,
    POTENTIAL,
    Spectra,
    SpectrumTables,
    convert_to_tables,
    interpolate_spectrum,
)


class Field:
    """A real field on a periodic grid, with a coefficient for each mode where a reference has power.

    Coefficients are in units of the reference's rms. Those units are fixed, so the parameterisation is
    centred, yet of order one as samplers expect.

    Parameters
    ----------
    grid : FlatSky
        The periodic grid.
    reference : array_like, shape (multipoles,)
        A C_l by multipole from 0.

    Attributes
    ----------
    ell : numpy.ndarray, shape (coefficients,)
        The multipole of each coefficient.
    size : int
        The number of coefficients.
    reference_rms : numpy.ndarray, shape grid.ell.shape
        The rms of each of the grid's modes under `reference`.
    """

    def __init__(self, grid: FlatSky, reference: ArrayLike) -> None:
        self.grid = grid
        reference = np.asarray(reference, float)
        lx = 2 * np.pi * np.fft.fftfreq(grid.shape[1], grid.pixel[1])
        ell = np.hypot(grid.ly, lx).ravel()
        power = interpolate_spectrum(reference, ell)
        support = power > 0
        self._support = np.flatnonzero(support).astype(np.int32)
        # Modes without power read a zero that is appended to the coefficients.
        self._indices = np.where(support, np.cumsum(support) - 1, self._support.size).astype(np.int32)
        # The usual case, in which slices replace indices and are far faster.
        self._lacks_only_mean = not support[0] and support[1:].all()
        self.ell, self.size = ell[support], self._support.size
        self._inverse_reference = 1 / power[support]
        self.reference_rms = np.sqrt(interpolate_spectrum(reference, grid.ell) / grid.pixel_area)

    def compute_std(self, spectrum: ArrayLike) -> Array:
        """Compute the prior standard deviation of each coefficient.

        Parameters
        ----------
        spectrum : array_like, shape (multipoles,)
            The field's C_l by multipole from 0.

        Returns
        -------
        jax.Array, shape (coefficients,)
            The square root of `spectrum` over the reference.
        """
        power = interpolate_spectrum(cast_to_default_dtype(spectrum), self.ell)
        return jnp.sqrt(power * cast_to_default_dtype(self._inverse_reference))

    def sample(self, name: str, spectrum: ArrayLike) -> Array:
        """Sample the field as a latent site of a NumPyro model.

        Parameters
        ----------
        name : str
            The name of the site, whose value is the coefficients.
        spectrum : array_like, shape (multipoles,)
            The field's C_l by multipole from 0.

        Returns
        -------
        jax.Array, shape grid.shape
            Its map.
        """
        return self.grid.to_map(self._sample_modes(name, spectrum))

    @convert_arguments
    def to_map(self, coefficients: Array) -> Array:
        """Convert coefficients to a map.

        Parameters
        ----------
        coefficients : array_like, shape (coefficients,)
            The value of the field's site.

        Returns
        -------
        jax.Array, shape grid.shape
            The map, in the units of the reference's field.
        """
        return self.grid.to_map(self.to_modes(coefficients))

    @convert_arguments
    def to_modes(self, coefficients: Array) -> Array:
        """Convert coefficients to the grid's modes.

        Parameters
        ----------
        coefficients : array_like, shape (coefficients,)
            The value of the field's site.

        Returns
        -------
        jax.Array, shape grid.ell.shape
            The unitary `rfft2` of the map.
        """
        return self.to_white_modes(coefficients) * cast_to_default_dtype(self.reference_rms)

    def from_modes(self, modes: Array) -> Array:
        """Convert the grid's modes to coefficients, as the inverse of `to_modes`.

        Parameters
        ----------
        modes : jax.Array, shape grid.ell.shape
            The unitary `rfft2` of a map.

        Returns
        -------
        jax.Array, shape (coefficients,)
            The coefficients. Modes without reference power are dropped.
        """
        return self.from_white_modes(modes / np.where(self.reference_rms > 0, self.reference_rms, np.inf))

    def to_white_modes(self, coefficients: Array) -> Array:
        """Convert coefficients to modes by an orthogonal transform, without the reference's rms.

        Parameters
        ----------
        coefficients : jax.Array, shape (coefficients,)
            Real Hartley coefficients.

        Returns
        -------
        jax.Array, shape grid.ell.shape
            Modes with the same norm.
        """
        if self._lacks_only_mean:
            plane = jnp.pad(coefficients, (1, 0)).reshape(self.grid.shape)
        else:
            plane = jnp.append(coefficients, 0.0)[self._indices].reshape(self.grid.shape)
        reflected = jnp.roll(plane[::-1, ::-1], (1, 1), axis=(0, 1))
        direct, opposite = (values[:, : self.grid.lx.size] for values in (plane, reflected))
        return ((direct + opposite) + 1j * (opposite - direct)) / 2

    def from_white_modes(self, modes: Array) -> Array:
        """Convert modes to coefficients, as the transpose of `to_white_modes`.

        Parameters
        ----------
        modes : jax.Array, shape grid.ell.shape
            The unitary `rfft2` of a map.

        Returns
        -------
        jax.Array, shape (coefficients,)
            Real Hartley coefficients.
        """
        missing_count = self.grid.shape[1] - modes.shape[1]
        opposite = jnp.roll((modes.real + modes.imag)[::-1, missing_count:0:-1], 1, axis=0)
        plane = jnp.concatenate([modes.real - modes.imag, opposite], axis=1).ravel()
        return plane[1:] if self._lacks_only_mean else plane[self._support]

    def _sample_modes(self, name: str, spectrum: ArrayLike) -> Array:
        return self._sample_normal(name, 0.0, self.compute_std(spectrum))

    def _sample_normal(self, name: str, mean: ArrayLike, std: Array) -> Array:
        """Sample the site `name`, with `std` for each entry of `ell`, and return its modes."""
        return self.to_modes(numpyro.sample(name, dist.Normal(mean, std).to_event(1)))


class SphericalField(Field):
    """A field on a `RingGrid`, whose `ell` has each multipole once.

    Its coefficients are the flattened square of `pack_modes`. Those without power have no effect.
    """

    def __init__(self, grid: RingGrid, reference: ArrayLike) -> None:
        self.grid = grid  # type: ignore[assignment]
        self.ell, self.size = grid.ell[0], (grid.lmax + 1) ** 2
        power = interpolate_spectrum(np.asarray(reference, float), self.ell)
        self._inverse_reference = 1 / np.where(power > 0, power, np.inf)
        self.reference_rms = np.sqrt(power[None] / grid.pixel_area)

    def compute_std(self, spectrum: ArrayLike) -> Array:
        power = interpolate_spectrum(cast_to_default_dtype(spectrum), self.ell)
        ratio = power * cast_to_default_dtype(self._inverse_reference)
        return jnp.sqrt(jnp.where(self._inverse_reference > 0, ratio, 1))

    def to_white_modes(self, coefficients: Array) -> Array:
        return unpack_modes(coefficients.reshape(self.grid.mode_shape))

    def from_white_modes(self, modes: Array) -> Array:
        return pack_modes(modes).ravel()

    def _sample_normal(self, name: str, mean: ArrayLike, std: Array) -> Array:
        square = jnp.where(jnp.tri(std.size, dtype=bool), std[:, None], std[None, :])
        return super()._sample_normal(name, mean, square.ravel())


class SkyFields:
    """The fields of a sky on one periodic grid, as a `sky` function receives them.

    Parameters
    ----------
    grid : FlatSky
        The periodic grid, which is wider than the map, and wider still for simulations.
    components : mapping of str to SkyComponent
        The sky's components by name.
    lensing : SplineLensing or LenseFlow
        How maps are lensed.

    Attributes
    ----------
    by_name : dict of str to Field
        The field of each component. TE has none.
    pp : Field
        That of the lensing potential.
    fg : Field or None
        That of the foreground, if there is one.
    """

    def __init__(self, grid: FlatSky, components: Components, lensing: LensingMethod) -> None:
        self.grid, self.components, self.lensing = grid, components, lensing
        self._basis = build_stokes_basis(grid, components)
        self._lens = build_lens(grid, lensing)
        field_type = SphericalField if isinstance(grid, RingGrid) else Field
        self.by_name: dict[str, Field] = {
            name: field_type(grid, each.fiducial)
            for name, each in components.items()
            if name != CROSS  # type: ignore[arg-type]
        }
        self.pp, self.fg = self.by_name[POTENTIAL], self.by_name.get(FOREGROUND)

    @property
    def tt(self) -> Field:
        """The field of the CMB's temperature."""
        return self.by_name[CMB]

    def lens(self, temperature: Array, phi: Array) -> Array:
        """Lens a map on `grid`.

        Parameters
        ----------
        temperature : jax.Array, shape grid.shape
            The unlensed map.
        phi : jax.Array, shape grid.shape
            The lensing potential, in rad^2.

        Returns
        -------
        jax.Array, shape grid.shape
            The lensed map.
        """
        return lens(self.grid, temperature, phi, self.lensing)

    def sample_sky(self, spectra: SpectrumTables) -> Array:
        """Sample the named components as latent sites of a NumPyro model, and add them through lensing.

        Parameters
        ----------
        spectra : mapping of str to array_like
            The C_l of each component to sample. "PP" must be among them if any of them is lensed.

        Returns
        -------
        jax.Array, shape (..., *grid.ell.shape)
            The modes of the sky in uK, with a leading axis of Stokes parameters if it is polarised.
        """
        modes: dict[str, Array] = {}
        for name, field in self.by_name.items():
            if name == E_MODES and CROSS in spectra:
                modes[name] = self._sample_correlated_e_modes(spectra, modes[CMB])
            elif name in spectra:
                modes[name] = field._sample_modes(self.components[name].site, spectra[name])
        phi = modes.pop(POTENTIAL, None)
        stokes = {
            name: self._basis.embed_field(each, self.components[name].field) for name, each in modes.items()
        }
        lensed, unlensed = sum_by_lensing(self.components, stokes)
        return unlensed if phi is None else self._lens_modes(lensed, phi) + unlensed

    def build_maps(self, latents: Mapping[str, Array]) -> dict[str, Array]:
        """Convert the values of latent sites to maps on `grid`.

        Parameters
        ----------
        latents : mapping of str to jax.Array
            Coefficients by site. Other sites are ignored.

        Returns
        -------
        dict of str to jax.Array
            A map for each site, and "kappa" if "phi" is among them.
        """
        return {site: self.grid.to_map(modes) for site, modes in self._build_modes(latents).items()}

    def _build_modes(self, latents: Mapping[str, Array]) -> dict[str, Array]:
        """Return the modes of each map of `build_maps`."""
        fields = {self.components[name].site: field for name, field in self.by_name.items()}
        modes = {site: field.to_modes(latents[site]) for site, field in fields.items() if site in latents}
        if "phi" in modes:
            modes["kappa"] = modes["phi"] * cast_to_default_dtype(self.grid.squared_wavenumber / 2)
        return modes

    def _lens_modes(self, modes: Array, phi: Array) -> Array:
        """Return the lensed modes of the Stokes parameters, from the unlensed ones and those of phi."""
        return self._lens.apply(self._lens.compute_deflection(phi), modes)

    def _sample_correlated_e_modes(self, spectra: SpectrumTables, temperature: Array) -> Array:
        """Sample E given the modes of T, and return its modes."""
        field, site = self.by_name[E_MODES], self.components[E_MODES].site

        def compute_regression(ell: np.ndarray) -> tuple[Array, Array]:
            """Return TE / TT, and the variance of E that T explains."""
            tt, te = (
                interpolate_spectrum(cast_to_default_dtype(spectra[name]), ell) for name in (CMB, CROSS)
            )
            slope = te / jnp.where(tt > 0, tt, jnp.inf)
            return slope, slope * te

        mean = field.from_modes(compute_regression(self.grid.ell)[0] * temperature)
        explained = compute_regression(field.ell)[1] * cast_to_default_dtype(field._inverse_reference)
        std = jnp.sqrt(field.compute_std(spectra[E_MODES]) ** 2 - explained)
        return field._sample_normal(site, mean, std)


def gaussian_sky(fields: SkyFields, spectra: Spectra) -> Array:
    """Sample independent Gaussian T, phi and g: the default `sky` of a `LensingModel`.

    Parameters
    ----------
    fields : SkyFields
        The fields to sample.
    spectra : Spectra
        Their spectra.

    Returns
    -------
    jax.Array, shape fields.grid.shape
        The map of lensed T plus g, in uK.
    """
    return fields.grid.to_map(fields.sample_sky(convert_to_tables(spectra)))
