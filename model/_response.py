"""The transfer function, noise and residual foregrounds of a map that combines frequency bands."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skymuse.model._core.arguments import convert_fields
from skymuse.model._defaults import FLUX_CUT_MJY, LMAX, MASS_CUT_MSUN, Stokes
from skymuse.model._foregrounds import Foregrounds, NonGaussianSky
from skymuse.model._foregrounds.extragalactic import ELL
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import Filter
from skymuse.model._lensing_model.model import LensingModel
from skymuse.model._observation.instrument import Instrument
from skymuse.model._sky.components import SkyComponent
from skymuse.model._sky.spectra import POLARISED_FOREGROUNDS, Spectra, fiducial_spectra

# The fraction of its peak below which a transfer function counts as zero.
_MIN_RELATIVE_TRANSFER = 0.01
# As fractions of `max_multipole`: where the filter starts to ring around holes, and the highest usable lmax.
_RINGING_ONSET, _MAX_LMAX = 0.84, 0.9


def combine_band_spectra(spectra: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the C_l of a weighted sum of bands.

    `spectra` has shape (bands, bands, multipoles), and `weights` has shape (bands, multipoles).
    """
    return np.einsum("al,abl,bl->l", weights, spectra, weights)


@convert_fields
@dataclass(frozen=True, eq=False)
class MapResponse:
    """How an internal linear combination (ILC) of bands responds to the sky.

    All tables are by multipole from 0, and the map has no power past their end. `weights`, `noise` and
    `foreground` are those of the temperature. E and B share a second set, and have the same `transfer`.

    Parameters
    ----------
    transfer : array_like, shape (multipoles,)
        The factor from the CMB to the map: beam, pixel window and filters together.
    weights : array_like, shape (bands, multipoles)
        The ILC weights. There are no rows if the map has no temperature.
    noise : array_like, shape (multipoles,), optional
        The C_l of the noise as it is in the map, in uK^2 sr.
    foreground : array_like, shape (multipoles,), optional
        The C_l of the residual foregrounds before `transfer`, in uK^2 sr.
    frequencies_ghz : tuple of float, optional
        The frequency of each band, in GHz.
    flux_cut_mjy, mass_cut_msun : float
        Sources above this flux at 150 GHz, and clusters above this M500c, were masked.
    has_known_cuts : bool
        False if those cuts are only assumed, as for a mask that was given as a map.
    flat_window : {"square", "none"}, optional
        The pixel window, if the bands were flat maps. `transfer` is then only a beam.
    weights_pol, noise_pol, foreground_pol : array_like, optional
        The same tables for each of E and B, if the map is polarised.

    Examples
    --------
    >>> response = MapResponse(np.ones(5000), np.ones((1, 5000)), noise=np.full(5000, 1e-6))
    >>> response.model(FlatSky((32, 32), 2.25)).observation.lmax
    3000.0
    """

    transfer: np.ndarray
    weights: np.ndarray
    noise: np.ndarray | None = None
    foreground: np.ndarray | None = None
    frequencies_ghz: tuple[float, ...] | None = None
    flux_cut_mjy: float = FLUX_CUT_MJY
    mass_cut_msun: float = MASS_CUT_MSUN
    has_known_cuts: bool = False
    flat_window: str | None = None
    weights_pol: np.ndarray | None = None
    noise_pol: np.ndarray | None = None
    foreground_pol: np.ndarray | None = None

    @property
    def stokes(self) -> str:
        """The Stokes parameters that have weights: "T", "QU" or "TQU"."""
        return ("T" if len(self.weights) else "") + ("" if self.weights_pol is None else "QU")

    @property
    def is_flat(self) -> bool:
        """Whether the bands were flat maps, and not HEALPix ones."""
        return self.flat_window is not None

    @property
    def max_multipole(self) -> int:
        """The highest multipole at which `transfer` is over 1% of its peak."""
        return int(np.flatnonzero(self.transfer > _MIN_RELATIVE_TRANSFER * self.transfer.max())[-1])

    @property
    def noise_table(self) -> np.ndarray:
        """`noise` as an `Instrument.noise_cl`. Reading it raises a `ValueError` if `noise` is None."""
        return self._build_noise_table(self.noise, "noise")

    def check_stokes(self, stokes: str) -> None:
        """Check that the map has some Stokes parameters.

        Parameters
        ----------
        stokes : {"T", "QU", "TQU"}
            The parameters that are needed.

        Raises
        ------
        ValueError
            If any of them has no weights.
        """
        if not set(stokes) <= set(self.stokes):
            raise ValueError(f"stokes is {stokes!r}, but the ILC was made with stokes = {self.stokes!r}")

    def has_noise(self, stokes: str) -> bool:
        """Report whether the map's noise is known.

        Parameters
        ----------
        stokes : {"T", "QU", "TQU"}
            The Stokes parameters that are fitted.

        Returns
        -------
        bool
            True if `build_noise_tables` succeeds for them.
        """
        return all((self.noise if letter == "T" else self.noise_pol) is not None for letter in stokes)

    def build_noise_tables(self, stokes: str) -> dict[str, np.ndarray]:
        """Build the arguments of `Instrument` that describe the map's noise.

        Parameters
        ----------
        stokes : {"T", "QU", "TQU"}
            The Stokes parameters that are fitted.

        Returns
        -------
        dict of str to numpy.ndarray
            `noise_cl` for T and `noise_cl_pol` for Q and U, in uK^2 sr.

        Raises
        ------
        ValueError
            If the noise of any of `stokes` is not known.
        """
        tables = {"noise_cl": self.noise_table} if "T" in stokes else {}
        if "QU" in stokes:
            tables["noise_cl_pol"] = self._build_noise_table(self.noise_pol, "polarised noise")
        return tables

    def apply_filter(self, table: np.ndarray) -> "MapResponse":
        """Build the response of the map after a further isotropic filter.

        Parameters
        ----------
        table : numpy.ndarray, shape (multipoles,)
            The filter's factor on amplitudes, as long as `transfer`.

        Returns
        -------
        MapResponse
            A copy with `transfer` and the noise filtered.
        """
        noise, noise_pol = (
            None if each is None else each * table**2 for each in (self.noise, self.noise_pol)
        )
        return replace(self, transfer=self.transfer * table, noise=noise, noise_pol=noise_pol)

    def model(
        self,
        grid: FlatSky,
        instrument: Instrument | None = None,
        *,
        stokes: Stokes = "T",
        lmax: float = LMAX,
        fiducial: Spectra | None = None,
        residual_fields: str = "EB",
        **options: Any,
    ) -> LensingModel:
        """Build the lensing model of a flat patch of the map.

        Parameters
        ----------
        grid : FlatSky
            The patch's pixels.
        instrument : Instrument, optional
            The noise, which replaces `noise`, and any further filtering.
        stokes : {"T", "QU", "TQU"}
            The Stokes parameters that are fitted. In a patch of the sphere, Q and U refer to north by
            default.
        lmax : float
            The highest multipole that is fitted.
        fiducial : Spectra, optional
            By default `fiducial_spectra()`. Its FG is replaced by `foreground`, if that is known.
        residual_fields : {"EB", "E", "B", ""}
            The fields in which a known `foreground_pol` is a component, FG_EE or FG_BB, unless `components`
            has one of that name. Leave out B if BB has bandpowers, which would be degenerate with it.
        **options
            Further arguments of `LensingModel`.

        Returns
        -------
        LensingModel
            The model, with `transfer` in its history.

        Raises
        ------
        ValueError
            If `lmax` is over 90% of `max_multipole`, neither `instrument` nor the noise is given, or the map
            lacks one of `stokes`.
        """
        self.check_stokes(stokes)
        noise_tables: dict[str, Any] = {} if instrument else self.build_noise_tables(stokes)
        instrument = instrument or Instrument(**noise_tables)
        if lmax > (limit := int(_MAX_LMAX * self.max_multipole)):
            raise ValueError(f"the map's filter cuts off above l = {limit}: lower lmax")
        fiducial = fiducial or fiducial_spectra()
        if self.foreground is not None:
            fiducial = fiducial._replace(fg=_extend_spectrum(self.foreground))
        options["stokes"] = stokes
        if stokes != "T" and self.foreground_pol is not None and options.get("foregrounds", True):
            spectrum = _extend_spectrum(self.foreground_pol)
            residuals = [
                SkyComponent(POLARISED_FOREGROUNDS[field], spectrum, field=field) for field in residual_fields
            ]
            by_name = {each.name: each for each in (*residuals, *options.get("components", ()))}
            options["components"] = list(by_name.values())
        if self.is_flat:
            instrument = replace(instrument, beam_table=self.transfer)
            options["pixel_window"] = self.flat_window == "square"
            return LensingModel(grid, instrument, lmax=lmax, fiducial=fiducial, **options)
        history = [Filter(np.append(self.transfer, 0))]
        # Near its cutoff, the filter rings around the holes that were inpainted on the sphere.
        options = {
            "fill_lmax": _RINGING_ONSET * self.max_multipole,
            "curved": True,
            "spherical": False,
        } | options
        options["stokes_frame"] = options.get("stokes_frame") or "north"
        return LensingModel(grid, instrument, lmax=lmax, fiducial=fiducial, history=history, **options)

    def build_foregrounds(self) -> Foregrounds:
        """Build the foreground model of the map's bands.

        Returns
        -------
        Foregrounds
            The model at `frequencies_ghz`, with the map's flux and mass cuts.

        Raises
        ------
        ValueError
            If `frequencies_ghz` is None.
        """
        if self.frequencies_ghz is None:
            raise ValueError("the map's frequencies are not known: give them to `skymuse ilc`")
        return Foregrounds(self.frequencies_ghz, self.flux_cut_mjy, self.mass_cut_msun)

    def build_non_gaussian_sky(self, prior_width: float | None = None) -> NonGaussianSky:
        """Build a simulator of the sky whose foreground is the ILC of `build_foregrounds`.

        Parameters
        ----------
        prior_width : float, optional
            The standard deviation of the priors on the log-amplitudes of clusters and of sources.
            By default these are not parameters.

        Returns
        -------
        NonGaussianSky
            A `sky` for `LensingModel.with_sky`.

        Raises
        ------
        ValueError
            If `frequencies_ghz` is None.
        """
        return NonGaussianSky(self.build_foregrounds(), self.weights, prior_width)

    def _build_noise_table(self, noise: np.ndarray | None, name: str) -> np.ndarray:
        """Return `noise` as a table for `Instrument`. `name` labels it in the error if it is None."""
        if noise is None:
            raise ValueError(
                f"the map's {name} is not known: give its splits or noise realisations, or give the bands' "
                "noise to `skymuse ilc`"
            )
        return noise if self.is_flat else np.append(noise, 0)


def _extend_spectrum(table: np.ndarray) -> np.ndarray:
    """Return a foreground's C_l continued as a constant, since simulations draw every mode of their grid."""
    return np.interp(ELL, np.arange(table.size), table) * (ELL > 1)
