"""Clusters, galaxies and diffuse emission that trace one convergence field, on a flat grid or the sphere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._core.arguments import convert_arguments
from skymuse.model._defaults import FLUX_CUT_MJY, MASS_CUT_MSUN
from skymuse.model._foregrounds import emission, halos, sources
from skymuse.model._foregrounds.populations import (
    Candidates,
    Geometry,
    Overdensity,
    Population,
    Signal,
    deposit_objects,
)
from skymuse.model._geometry.flat_sky import ARCMIN, cast_to_default_dtype
from skymuse.model._sky.spectra import fiducial_spectra, interpolate_spectrum

SPT3G_GHZ = (95.0, 150.0, 220.0)
ELL = np.arange(10_001)

# Overdensities near z = 0.7 and z = 2: their rms over the convergence's, and their correlation with it.
_OVERDENSITIES = {"low_z": (2.0, 0.5), "high_z": (0.75, 0.8)}
_OVERDENSITY_DAMPING_ELL = 3000
_GALAXY_BIAS = 2.0
# Fainter galaxies are numerous enough to be drawn as a Gaussian field.
_MIN_DISCRETE_FLUX_MJY = {"radio": 0.3, "dusty": 0.8}
# A halo's profile is interpolated between those of these values of R500c, in arcmin.
_PRESSURE_RADII = (1.0, 2.5, 6.0, 15.0)
_MASS_RADII = (1.2, 4.0)
_TYPICAL_RADIUS = 1.5
# The kSZ signal in uK sr per Msun / Mpc^2 of M500c, at 300 km/s.
_KSZ_PER_MASS = 2.6e-14

# These are fitted to Agora's six spectra, its masked tSZ, and the residuals of three kinds of ILC.
_PRESSURE_FACTOR = 1.86
_GAS_RADIUS_FACTOR = 2.2
_RADIO_INDEX = -1.04
_DUST_INDEX_SPREAD = 0.63
_FAINT_DUSTY_FLUX_FACTOR = 1.125
_CLUSTERED_DUST_INDEX = 2.52
_CLUSTERED_DUST_JY_SR = 8500.0
_HALO_DUST_MJY_AT_1E14_MSUN = 0.1
_DIFFUSE_KSZ_D_ELL = 0.91


class ForegroundSky(NamedTuple):
    """One realisation of `Foregrounds`.

    Attributes
    ----------
    emission
        The modes of each output in uK, with the output as the first axis.
    halo_kappa
        The modes of the halos' convergence, less its part that is linear in the overdensity.
    objects
        The objects of each population.
    """

    emission: Array
    halo_kappa: Array
    objects: dict[str, Candidates]


@dataclass(frozen=True)
class Foregrounds:
    """A halo and source model of the tSZ and kSZ, the clustered and Poisson CIB, and radio galaxies.

    It is an approximation whose spectra are fitted to those of the Agora simulation. Its outputs are the
    bands or, where a method is given `weights`, linear combinations of them.

    Parameters
    ----------
    frequencies_ghz : sequence of float
        The frequency of each band, in GHz.
    flux_cut_mjy, mass_cut_msun : float
        Sources above this flux at 150 GHz, and clusters above this M500c, are omitted as if masked.
    tsz_amplitude, source_counts, tracing : float
        Factors on Compton y, on the numbers of galaxies, and on every linear bias.

    Examples
    --------
    >>> Foregrounds().compute_spectra().shape
    (3, 3, 10001)
    """

    frequencies_ghz: Sequence[float] = SPT3G_GHZ
    flux_cut_mjy: float = FLUX_CUT_MJY
    mass_cut_msun: float = MASS_CUT_MSUN
    tsz_amplitude: float = 1.0
    source_counts: float = 1.0
    tracing: float = 1.0

    @convert_arguments
    def compute_spectra(
        self, weights: np.ndarray | None = None, strengths: Mapping[str, Any] | None = None
    ) -> Any:
        """Compute the auto- and cross-spectra of the outputs.

        Parameters
        ----------
        weights : array_like, shape (outputs, bands, multipoles), optional
            Linear combinations of the bands. The last multipole's weights extend to all higher ones.
        strengths : mapping of str to float, optional
            Factors on kinds of emission, such as "tsz", "radio" or "dusty". They may be JAX tracers.

        Returns
        -------
        numpy.ndarray or jax.Array, shape (outputs, outputs, 10001)
            C_l in uK^2 sr, by multipole from 0. It is a JAX array if any strength is one.
        """
        gains = self._compute_gains(weights, strengths)
        total = _compute_outer_product(gains["ksz"]) * self._diffuse_ksz[None, None]
        faint_dust = _compute_outer_product(gains["warm dust"]) + _compute_outer_product(gains["cool dust"])
        total += faint_dust * self._faint_shot_noise / 2
        responses = {
            "low_z": np.zeros(gains["ksz"].shape),
            "high_z": gains["clustered dust"] * self._clustered_dust,
        }
        for population in self.populations.values():
            profiles = [gains[signal.emission] * signal.profile[None] for signal in population.signals]
            shot_noise = population.compute_shot_noise()
            for signal, profile, row in zip(population.signals, profiles, shot_noise, strict=True):
                partners = sum(power * other[None] for power, other in zip(row, profiles, strict=True))
                total += profile[:, None] * partners
                responses[population.overdensity] += population.compute_linear_response(signal) * profile
        kappa_response = np.zeros(gains["ksz"].shape)
        for name, overdensity in self._overdensities.items():
            amplitude = responses[name] * np.sqrt(overdensity.spectrum)[None]
            total += (1 - overdensity.correlation**2) * _compute_outer_product(amplitude)
            kappa_response += overdensity.correlation * amplitude
        return total + _compute_outer_product(kappa_response)

    @convert_arguments
    def draw(
        self,
        key: Array,
        geometry: Geometry,
        white_kappa: Any,
        weights: np.ndarray | None = None,
        strengths: Mapping[str, Any] | None = None,
        brightest_mjy: float = np.inf,
    ) -> ForegroundSky:
        """Draw a realisation that is correlated with a convergence field.

        Parameters
        ----------
        key : jax.Array
            A random key.
        geometry : FlatSky or Sphere
            The pixels and their modes.
        white_kappa : array_like, shape geometry.ell.shape
            The modes of the convergence's Gaussian part, whitened to C_l = 1.
        weights, strengths : optional
            As in `compute_spectra`.
        brightest_mjy : float
            Sources above this flux are catalogued but not drawn, since a band limit would make them ring.

        Returns
        -------
        ForegroundSky
            Its `emission` holds the modes of each output in uK, of shape (outputs, *geometry.ell.shape).
        """
        keys = iter(jax.random.split(key, 8))
        gains = self._compute_gains(weights, None)

        def draw_white_modes(power: Any = 1.0) -> Array:
            pixels = jax.random.normal(next(keys), geometry.shape) * jnp.sqrt(power / geometry.pixel_area)
            return geometry.to_modes(pixels)

        def apply_filters(tables: np.ndarray, modes: Array) -> Array:
            responses = [interpolate_spectrum(table, geometry.ell) for table in np.atleast_2d(tables)]
            return cast_to_default_dtype(np.array(responses)) * modes[None]

        modes = {}
        for name, (spectrum, correlation) in self._overdensities.items():
            white = correlation * white_kappa + (1 - correlation**2) ** 0.5 * draw_white_modes()
            modes[name] = apply_filters(np.sqrt(spectrum), white)[0]
        maps = {name: geometry.to_map(values) for name, values in modes.items()}
        total = apply_filters(gains["ksz"] * np.sqrt(self._diffuse_ksz), draw_white_modes())
        total += apply_filters(gains["clustered dust"] * self._clustered_dust, modes["high_z"])
        density = self._overdensities["high_z"].compute_relative_density(self._galaxy_bias, maps["high_z"])
        for name in ("warm dust", "cool dust"):
            total += apply_filters(
                gains[name] * np.sqrt(self._faint_shot_noise / 2), draw_white_modes(density)
            )

        kappa = jnp.zeros(geometry.ell.shape)
        objects = {}
        for name, population in self.populations.items():
            traced = population.overdensity
            objects[name] = population.draw_objects(
                next(keys), geometry, self._overdensities[traced], maps[traced]
            )
            is_drawn = population.columns.get("flux_mjy", 0) < brightest_mjy
            for signal in population.signals:
                points = deposit_objects(geometry, objects[name], signal.amplitudes * is_drawn)
                if signal.emission == "kappa":
                    linear_part = population.compute_linear_response(signal) * modes[traced]
                    kappa += apply_filters(signal.profile, points - linear_part)[0]
                else:
                    strength = (strengths or {}).get(signal.emission, 1.0)
                    total += apply_filters(gains[signal.emission] * signal.profile, strength * points)
        # No survey measures the monopole or the dipole.
        has_power = geometry.ell > 1.5
        return ForegroundSky(total * has_power[None], kappa * has_power, objects)

    def catalogue(self, sky: ForegroundSky, population: str) -> dict[str, np.ndarray]:
        """List the objects of a realisation.

        Parameters
        ----------
        sky : ForegroundSky
            A result of `draw`.
        population : {"clusters", "radio", "dusty"}
            The kind of object.

        Returns
        -------
        dict of str to numpy.ndarray, each of shape (objects,)
            "pixel", which indexes the flattened map. Clusters also have "mass" (M500c in Msun) and
            "redshift", and galaxies have "flux_mjy" at 150 GHz.
        """
        pixel_index, type_index, is_accepted = map(np.asarray, sky.objects[population])
        columns = self.populations[population].columns
        properties = {name: values[type_index[is_accepted]] for name, values in columns.items()}
        return {"pixel": pixel_index[is_accepted]} | properties

    @cached_property
    def halo_kappa_spectrum(self) -> np.ndarray:
        """The C_l of `ForegroundSky.halo_kappa`, by multipole from 0."""
        population = self.populations["clusters"]
        profiles = np.array([signal.profile * (signal.emission == "kappa") for signal in population.signals])
        return np.sum(profiles * (population.compute_shot_noise() @ profiles), axis=0)

    @cached_property
    def populations(self) -> dict[str, Population]:
        """The discrete objects: "clusters", and "radio" and "dusty" galaxies."""
        galaxies = {kind: self._build_galaxies(kind) for kind in _MIN_DISCRETE_FLUX_MJY}
        return {"clusters": self._build_clusters(), **galaxies}

    @cached_property
    def seds(self) -> dict[str, np.ndarray]:
        """The SED of each kind of emission: uK in each band per unit of y, of uK, or of Jy/sr at 150 GHz."""
        ghz = np.array(self.frequencies_ghz)
        return {
            "tsz": emission.compute_tsz_sed(ghz),
            "ksz": np.ones(ghz.size),
            "kappa": np.zeros(ghz.size),
            "radio": emission.compute_power_law_sed(ghz, _RADIO_INDEX),
            "dusty": emission.compute_greybody_sed(ghz),
            "warm dust": emission.compute_greybody_sed(ghz, emission.DUST_INDEX + _DUST_INDEX_SPREAD),
            "cool dust": emission.compute_greybody_sed(ghz, emission.DUST_INDEX - _DUST_INDEX_SPREAD),
            "clustered dust": emission.compute_greybody_sed(ghz, _CLUSTERED_DUST_INDEX),
        }

    def _compute_gains(
        self, weights: np.ndarray | None, strengths: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Return the response of the outputs to each kind of emission, of shape (outputs, multipoles)."""
        if weights is None:
            weights = np.eye(len(self.frequencies_ghz))[..., None]
        weights = weights[..., np.minimum(ELL, weights.shape[-1] - 1)]
        gains = {name: np.einsum("obl,b->ol", weights, sed) for name, sed in self.seds.items()}
        return gains | {name: strength * gains[name] for name, strength in (strengths or {}).items()}

    def _build_clusters(self) -> Population:
        table = halos.build_halo_table()
        # Each cell of the table gives two types, one approaching and one receding.
        indices = np.tile(np.flatnonzero(table.mass < self.mass_cut_msun), 2)
        halo = halos.HaloTable(*(column[indices] for column in table))
        velocity_sign = np.repeat([-1.0, 1.0], indices.size // 2)

        def build_signals(amplitudes: np.ndarray, radii: Sequence[float], kind: str) -> list[Signal]:
            """Divide each halo's amplitude between the profiles of `radii`, linearly in log radius."""
            radius_factor = _GAS_RADIUS_FACTOR if kind == "tsz" else 1
            log_radii = np.log(radius_factor * halo.radius / ARCMIN)
            return [
                Signal(
                    amplitudes * np.interp(log_radii, np.log(radii), basis_vector),
                    halos.compute_pressure_profile(ELL, radius * ARCMIN),
                    kind,
                )
                for radius, basis_vector in zip(radii, np.eye(len(radii)), strict=True)
            ]

        ksz = _KSZ_PER_MASS * velocity_sign * halo.mass / halo.distance**2
        dust_jy = 1e-3 * _HALO_DUST_MJY_AT_1E14_MSUN * (halo.mass / 1e14) ** 0.7
        return Population(
            halo.per_steradian / 2,
            self._overdensities["low_z"].clip_bias(self.tracing * halo.bias),
            "low_z",
            build_signals(_PRESSURE_FACTOR * self.tsz_amplitude * halo.y, _PRESSURE_RADII, "tsz")
            + build_signals(halo.kappa, _MASS_RADII, "kappa")
            + build_signals(ksz, [_TYPICAL_RADIUS], "ksz")
            + build_signals(dust_jy, [_TYPICAL_RADIUS], "clustered dust"),
            {"mass": halo.mass, "redshift": halo.redshift},
        )

    def _build_galaxies(self, kind: str) -> Population:
        flux_mjy, per_steradian = sources.compute_number_counts(kind)
        is_discrete = (flux_mjy > _MIN_DISCRETE_FLUX_MJY[kind]) & (flux_mjy < self.flux_cut_mjy)
        return Population(
            self.source_counts * per_steradian[is_discrete],
            np.full(is_discrete.sum(), self._galaxy_bias),
            "high_z",
            [Signal(1e-3 * flux_mjy[is_discrete], np.ones(ELL.size), kind)],
            {"flux_mjy": flux_mjy[is_discrete]},
        )

    @cached_property
    def _overdensities(self) -> dict[str, Overdensity]:
        kappa_spectrum = fiducial_spectra().pp[ELL] * (ELL * (ELL + 1) / 2) ** 2
        damped = kappa_spectrum * np.exp(-((ELL / _OVERDENSITY_DAMPING_ELL) ** 2))
        return {
            name: Overdensity(relative_rms**2 * damped, correlation)
            for name, (relative_rms, correlation) in _OVERDENSITIES.items()
        }

    @property
    def _galaxy_bias(self) -> float:
        return float(self._overdensities["high_z"].clip_bias(self.tracing * _GALAXY_BIAS))

    @property
    def _clustered_dust(self) -> float:
        """The clustered CIB per unit of overdensity, in Jy/sr at 150 GHz."""
        return _CLUSTERED_DUST_JY_SR * self._galaxy_bias

    @property
    def _faint_shot_noise(self) -> float:
        """The C_l of the dusty galaxies that are not drawn as objects, in Jy^2/sr at 150 GHz."""
        flux_mjy, per_steradian = sources.compute_number_counts("dusty")
        is_faint = flux_mjy <= _MIN_DISCRETE_FLUX_MJY["dusty"]
        flux_jy = 1e-3 * _FAINT_DUSTY_FLUX_FACTOR * flux_mjy[is_faint]
        return self.source_counts * per_steradian[is_faint] @ flux_jy**2

    @property
    def _diffuse_ksz(self) -> np.ndarray:
        """The C_l of the kSZ from outside the clusters, in uK^2 sr."""
        return _DIFFUSE_KSZ_D_ELL * 2 * np.pi / (ELL**2 + 500.0**2)


def _compute_outer_product(gains: Any) -> Any:
    """Return an array of shape (outputs, outputs, multipoles), from one of shape (outputs, multipoles)."""
    return gains[:, None] * gains[None]
