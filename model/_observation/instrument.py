"""A survey's description of its beam, filtering and noise."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from skymuse.model._core.arguments import check_integer, convert_real_array, convert_real_number
from skymuse.model._defaults import ALPHA_KNEE, POLARISED_NOISE_RATIO
from skymuse.model._geometry.filters import build_block_average, gaussian_beam, pixel_window
from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky
from skymuse.model._geometry.linear_operators import (
    Filter,
    Response,
    evaluate_response,
    multiply_filter_responses,
)
from skymuse.model._geometry.resampling import PixelResponse, Resampling
from skymuse.model._geometry.sky_coordinates import get_celestial_wcs

# Doohan et al., Table 1: noise_uk_arcmin, beam_arcmin, ell_knee and alpha_knee.
_SPT3G_BANDS = {
    "ilc": (4.0, 1.3, 0.0, -3.0),
    "95": (4.74, 1.7, 1200.0, -3.0),
    "150": (3.95, 1.2, 2200.0, -4.0),
    "220": (14.0, 1.0, 2300.0, -4.0),
}
# The mutually exclusive parameters that describe the noise.
NOISE_SOURCES = ("noise_uk_arcmin", "noise_cl", "splits", "noise_realisations")
_POLARISATION_NUMBERS = ("noise_pol_uk_arcmin", "ell_knee_pol", "alpha_knee_pol")
# The knee and index of the 1/f noise in Q and U that SPT-3G's forecasts use for each band.
_SPT3G_POLARISATION_KNEE: dict[str, Any] = {"ell_knee_pol": 300.0, "alpha_knee_pol": -1.0}
# Deconvolution divides by at least this B_l.
_MIN_DECONVOLVED_BEAM = 1e-3
# The allowed range of a beam's maximum below `_BEAM_PEAK_LMAX`. A map may be calibrated away from the peak.
_BEAM_PEAK_RANGE = (0.5, 2.0)
_BEAM_PEAK_LMAX = 3000
_FREQUENCY_RANGE_GHZ = (10.0, 1000.0)
_ARRAY_DIMENSIONS = {
    "noise_cl": None,
    "transfer": None,
    "beam_table": 1,
    "inverse_variance": None,
    "noise_cl_pol": None,
    "noise_cl_bb": None,
    "splits": None,
    "split_weights": 1,
    "noise_realisations": None,
}
_STACKS = ("splits", "noise_realisations")
# The allowed numbers of axes of the arrays that have two forms.
_ALTERNATIVE_DIMENSIONS = {
    **dict.fromkeys(("noise_cl", "noise_cl_pol", "noise_cl_bb", "transfer", "inverse_variance"), (1, 2)),
    **dict.fromkeys(_STACKS, (3, 4)),
}


@dataclass(frozen=True)
class Instrument:
    """The beam, filtering and noise of a map.

    Describe the noise by one of `noise_uk_arcmin`, `noise_cl`, `splits` and `noise_realisations`, or by
    `inverse_variance` alone. Levels and spectra are those of T unless their names say otherwise. For a
    polarised map, each of `splits` and `noise_realisations` has the map's axis of Stokes parameters.

    Parameters
    ----------
    noise_uk_arcmin : float, optional
        The white noise level in uK-arcmin, before `transfer` and with the beam not divided out.
    beam_arcmin : float
        The full width at half maximum of a Gaussian beam, in arcmin.
    ell_knee, alpha_knee : float
        The white noise power is multiplied by 1 + (l / ell_knee)^alpha_knee. `alpha_knee` is negative.
    noise_cl : array_like or callable, optional
        The noise spectrum in uK^2 sr, as it is in the map: a table by multipole from 0, or a function of
        (ly, lx) such as `operators.plane_table` returns.
    beam_table : array_like, shape (multipoles,), optional
        B_l by multipole from 0, which replaces the Gaussian beam.
    transfer : array_like or callable, optional
        The factor by which filtering has multiplied each mode's amplitude, apart from beam and pixel window.
        It has the same forms as `noise_cl`.
    deconvolved : bool
        Whether the beam has been divided out of the map.
    inverse_variance : array_like, shape (rows, columns) or (12 nside^2,), optional
        That of each pixel's noise, in uK^-2. With another description of the noise it gives only the
        relative depth, and a level or spectrum is then that at the median depth.
    splits : array_like, shape (splits, ..., rows, columns), optional
        Maps of the same sky with independent noise, in uK.
    split_weights : array_like, shape (splits,), optional
        The weights with which `splits` average to the map. By default they are equal.
    noise_realisations : array_like, shape (realisations, ..., rows, columns), optional
        Maps of noise alone, in uK. Simulation i uses map i.
    binning : tuple of int
        The rows and columns of the survey's native pixels that were averaged into each pixel of the map.
        Spectra and filters describe the map before that averaging.
    resampling : Resampling, optional
        That of the grid, which `LensingModel` sets. Spectra and filters describe the map before it.
    depth_wcs : astropy.wcs.WCS, optional
        The WCS of `inverse_variance`. By default it is taken from it, if it is a pixell map.
    noise_pol_uk_arcmin : float, optional
        The white noise level of Q and of U, in uK-arcmin. By default it is sqrt(2) times that of T.
    ell_knee_pol, alpha_knee_pol : float, optional
        The 1/f noise of Q and U. By default they are `ell_knee` and `alpha_knee`.
    noise_cl_pol : array_like or callable, optional
        The noise spectrum of E and of B, in the forms of `noise_cl`. By default it is twice `noise_cl`.
    noise_cl_bb : array_like or callable, optional
        The noise spectrum of B, if it differs from `noise_cl_pol`, which is then that of E alone.
    frequency_ghz : float, optional
        The band's effective frequency, in GHz. A model of several bands needs it.

    Raises
    ------
    ValueError
        If the noise or the beam is described twice, the noise is not described, or a value is out of range.

    Examples
    --------
    >>> Instrument(noise_uk_arcmin=4.0, beam_arcmin=1.3) == Instrument.spt3g()
    True
    """

    noise_uk_arcmin: float | None = None
    beam_arcmin: float = 0.0
    ell_knee: float = 0.0
    alpha_knee: float = ALPHA_KNEE
    noise_cl: Response | None = field(default=None, compare=False, repr=False)
    beam_table: np.ndarray | None = field(default=None, compare=False, repr=False)
    transfer: Response | None = field(default=None, compare=False, repr=False)
    deconvolved: bool = False
    inverse_variance: np.ndarray | None = field(default=None, compare=False, repr=False)
    splits: np.ndarray | None = field(default=None, compare=False, repr=False)
    split_weights: np.ndarray | None = field(default=None, compare=False, repr=False)
    noise_realisations: np.ndarray | None = field(default=None, compare=False, repr=False)
    binning: tuple[int, int] = (1, 1)
    resampling: Resampling | None = field(default=None, compare=False, repr=False)
    depth_wcs: Any = field(default=None, compare=False, repr=False)
    noise_pol_uk_arcmin: float | None = None
    ell_knee_pol: float | None = None
    alpha_knee_pol: float | None = None
    noise_cl_pol: Response | None = field(default=None, compare=False, repr=False)
    noise_cl_bb: Response | None = field(default=None, compare=False, repr=False)
    frequency_ghz: float | None = None

    def __post_init__(self) -> None:
        self._convert_arguments()
        self._check_noise()
        self._check_beam()
        low, high = _FREQUENCY_RANGE_GHZ
        if self.frequency_ghz is not None and not low <= self.frequency_ghz <= high:
            raise ValueError(f"frequency_ghz must be from {low:g} to {high:g}, not {self.frequency_ghz:g}")

    @classmethod
    def spt3g(cls, band: str | int = "ilc") -> "Instrument":
        """Build the instrument of two years of SPT-3G, from Table 1 of Doohan et al.

        Parameters
        ----------
        band : {"ilc", 95, 150, 220}
            The ILC map, or a frequency in GHz. 90 is another name for the 95 GHz band.

        Returns
        -------
        Instrument
            Its Gaussian beam, and its white and 1/f noise, and its nominal frequency.

        Raises
        ------
        ValueError
            If SPT-3G has no such band.
        """
        name = str(band).removesuffix(".0").replace("90", "95")
        if name not in _SPT3G_BANDS:
            raise ValueError(f"SPT-3G has no band {band!r}; choose from {', '.join(_SPT3G_BANDS)}")
        instrument = cls(*_SPT3G_BANDS[name])
        if name == "ilc":
            return instrument
        return replace(instrument, frequency_ghz=float(name), **_SPT3G_POLARISATION_KNEE)

    def build_polarised(self, field_name: str = "E") -> "Instrument":
        """Build the instrument whose noise level and spectrum are those of this one's E or B.

        Parameters
        ----------
        field_name : {"E", "B"}
            The field. The two differ only by `noise_cl_bb`.

        Returns
        -------
        Instrument
            It has the same beam and filtering, and no separate description of polarised noise.
        """
        level, spectrum = self.noise_pol_uk_arcmin, self.noise_cl_pol
        if field_name == "B" and self.noise_cl_bb is not None:
            spectrum = self.noise_cl_bb
        if level is None and spectrum is None:
            level = (
                None if self.noise_uk_arcmin is None else POLARISED_NOISE_RATIO**0.5 * self.noise_uk_arcmin
            )
            spectrum = None if self.noise_cl is None else _scale_to_polarised(self.noise_cl)
        # A spectrum already holds the 1/f noise.
        default_knee = self.ell_knee if spectrum is None else 0.0
        return replace(
            self,
            noise_uk_arcmin=level,
            noise_cl=spectrum,
            ell_knee=default_knee if self.ell_knee_pol is None else self.ell_knee_pol,
            alpha_knee=self.alpha_knee if self.alpha_knee_pol is None else self.alpha_knee_pol,
            noise_pol_uk_arcmin=None,
            ell_knee_pol=None,
            alpha_knee_pol=None,
            noise_cl_pol=None,
            noise_cl_bb=None,
        )

    @property
    def beam(self) -> Filter:
        """The filter of `beam_table`, or else that of the Gaussian beam."""
        return gaussian_beam(self.beam_arcmin) if self.beam_table is None else Filter(self.beam_table)

    @property
    def filters(self) -> list[Filter]:
        """The filters that were applied to the pixelised map, and so to its noise too."""

        def compute_inverse_beam(ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
            return 1 / np.maximum(evaluate_response(self.beam.response, ly, lx), _MIN_DECONVOLVED_BEAM)

        responses = (self.mean_transfer, compute_inverse_beam if self.deconvolved else None)
        filters = [Filter(response, in_plane=True) for response in responses if response is not None]
        return filters if self.resampling is None else [*filters, self.resampling.low_pass]

    @cached_property
    def mean_transfer(self) -> Response | None:
        """`transfer` along the map's axes, which differ from the native ones if it was resampled."""
        if self.transfer is None or self.resampling is None:
            return self.transfer
        return self.resampling.average_response(self.transfer, exponent=2)

    def build_history(self, grid: FlatSky, has_window: bool) -> list[Filter]:
        """Build the default `history` of a `LensingModel`.

        Parameters
        ----------
        grid : FlatSky
            The map's pixels.
        has_window : bool
            Whether each native pixel holds the average of the sky over it, and not a point sample.

        Returns
        -------
        list of Filter
            The beam, pixel window and `filters`, in the order in which they act on the sky.
        """
        if self.binning != (1, 1):
            window = pixel_window(grid) if has_window else build_block_average(grid, self.binning)
            return [self.beam, *self.filters, window]
        if not has_window:
            return [self.beam, *self.filters]
        window = pixel_window(grid) if self.resampling is None else self.resampling.pixel_window
        return [self.beam, window, *self.filters]

    def compute_noise_spectrum(self, grid: FlatSky) -> np.ndarray:
        """Compute the noise spectrum that `noise_uk_arcmin` or `noise_cl` describes.

        Parameters
        ----------
        grid : FlatSky
            A grid with the map's pixel size.

        Returns
        -------
        numpy.ndarray, shape grid.ell.shape
            N_l in uK^2 sr, as it is in the map.

        Raises
        ------
        ValueError
            If the noise is described only by maps.
        """
        fundamental_ell = min(grid.ly[1, 0], grid.lx[0, 1])
        if self.binning == (1, 1):
            return self._evaluate_noise(grid.ly, grid.lx, fundamental_ell)
        # Averaging aliases every mode of the native pixels onto one of the map's.
        aliases = [
            [
                ((axis * side / (2 * np.pi) + shift + count / 2) % count - count / 2) * 2 * np.pi / side
                for shift in range(count)
            ]
            for axis, side, count in zip((grid.ly, grid.lx), grid.pixel, self.binning, strict=True)
        ]
        window = build_block_average(grid, self.binning).response
        terms = (
            self._evaluate_noise(ly, lx, fundamental_ell) * evaluate_response(window, ly, lx) ** 2
            for ly, lx in product(*aliases)
        )
        return sum(terms, np.zeros(grid.ell.shape))

    def tabulate_noise(self, lmax: int) -> np.ndarray:
        """Compute the isotropic noise spectrum that `noise_uk_arcmin` or `noise_cl` describes.

        Parameters
        ----------
        lmax : int
            The last multipole.

        Returns
        -------
        numpy.ndarray, shape (lmax + 1,)
            N_l in uK^2 sr, as it is in the map.
        """
        return self._evaluate_noise(np.arange(lmax + 1.0), np.zeros(1), fundamental_ell=2.0)

    @cached_property
    def _mean_noise_cl(self) -> Response | None:
        """`noise_cl` along the map's axes, after any resampling."""
        if self.noise_cl is None or self.resampling is None:
            return self.noise_cl
        mean = self.resampling.average_response(self.noise_cl, exponent=1)
        low_pass = self.resampling.low_pass.response
        return lambda ly, lx: evaluate_response(mean, ly, lx) * evaluate_response(low_pass, ly, lx) ** 2

    def _evaluate_noise(self, ly: np.ndarray, lx: np.ndarray, fundamental_ell: float) -> np.ndarray:
        """Return N_l before binning, in uK^2 sr. The 1/f term is constant below `fundamental_ell`."""
        if self._mean_noise_cl is not None:
            return evaluate_response(self._mean_noise_cl, ly, lx)
        if self.noise_uk_arcmin is None:
            raise ValueError(
                "the instrument has neither noise_uk_arcmin nor noise_cl: a LensingModel measures its noise "
                "spectrum, as `observation.map_noise`"
            )
        ell = np.maximum(np.hypot(ly, lx), fundamental_ell)
        level = self.noise_uk_arcmin * ARCMIN * multiply_filter_responses(self.filters, ly, lx)
        return level**2 * (1 + (self.ell_knee / ell) ** -self.alpha_knee)

    def _convert_arguments(self) -> None:
        """Store numbers as floats, arrays as plain NumPy arrays, and `binning` as integers."""
        object.__setattr__(self, "depth_wcs", self.depth_wcs or get_celestial_wcs(self.inverse_variance))
        numbers = ("noise_uk_arcmin", "beam_arcmin", "ell_knee", "alpha_knee", "frequency_ghz")
        for name in (*numbers, *_POLARISATION_NUMBERS):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert_real_number(value, name))
        for name, ndim in _ARRAY_DIMENSIONS.items():
            if (values := getattr(self, name)) is not None and not callable(values):
                # Stacks can be large, and are used in single precision.
                dtype = np.float32 if name in _STACKS else float
                object.__setattr__(self, name, convert_real_array(values, name, ndim, dtype))
        for name, (fewer, more) in _ALTERNATIVE_DIMENSIONS.items():
            if isinstance(values := getattr(self, name), np.ndarray) and values.ndim not in (fewer, more):
                raise ValueError(f"{name} must be a {fewer}-D or {more}-D array, got shape {values.shape}")
        if np.shape(self.binning) != (2,):
            raise ValueError(f"binning must be two integers, got {self.binning!r}")
        object.__setattr__(self, "binning", tuple(check_integer(side, "binning", 1) for side in self.binning))

    def _check_noise(self) -> None:
        """Raise a `ValueError` unless the noise is described once, by values in range."""
        sources = [name for name in NOISE_SOURCES if getattr(self, name) is not None]
        if len(sources) > 1:
            raise ValueError(f"give only one of {' and '.join(sources)}")
        if self.noise_cl_bb is not None and self.noise_cl_pol is None:
            raise ValueError("noise_cl_bb needs noise_cl_pol, the noise spectrum of E")
        polarised = [
            name for name in ("noise_cl_pol", *_POLARISATION_NUMBERS) if getattr(self, name) is not None
        ]
        if polarised:
            try:
                self.build_polarised()
            except ValueError as error:
                raise ValueError(f"for Q and U, with {' and '.join(polarised)}: {error}") from None
        if not (sources or polarised) and self.inverse_variance is None:
            raise ValueError(f"give one of {', '.join(NOISE_SOURCES)} or inverse_variance")
        if self.ell_knee and set(sources) - {"noise_uk_arcmin"}:
            raise ValueError(f"{sources[0]} already holds the 1/f noise: leave out ell_knee")
        if self.noise_uk_arcmin is not None and not 0 < self.noise_uk_arcmin < np.inf:
            raise ValueError(f"noise_uk_arcmin must be positive, not {self.noise_uk_arcmin}")
        if not 0 <= self.ell_knee < np.inf:
            raise ValueError(f"ell_knee must be zero or positive, not {self.ell_knee}")
        if not self.alpha_knee < 0:
            raise ValueError(f"alpha_knee must be negative, as in (l / knee)^-3, not {self.alpha_knee}")

    def _check_beam(self) -> None:
        """Raise a `ValueError` if the beam is described twice, or by values out of range."""
        if not 0 <= self.beam_arcmin < np.inf:
            raise ValueError(f"beam_arcmin must be zero or positive, not {self.beam_arcmin}")
        if self.beam_table is None:
            return
        if self.beam_arcmin:
            raise ValueError("give only one of beam_arcmin and beam_table")
        peak = evaluate_response(self.beam_table, np.arange(_BEAM_PEAK_LMAX), np.zeros(1)).max()
        if not _BEAM_PEAK_RANGE[0] < peak < _BEAM_PEAK_RANGE[1]:
            raise ValueError(f"beam_table must hold finite B_l with a peak near 1, got a peak of {peak:.3g}")


def _scale_to_polarised(spectrum: Response) -> Response:
    """Return the default noise spectrum of E and B from that of T, in the same form."""
    if isinstance(spectrum, PixelResponse):
        return PixelResponse(_scale_to_polarised(spectrum.response))
    if callable(spectrum):
        return lambda ly, lx: POLARISED_NOISE_RATIO * np.asarray(spectrum(ly, lx))
    return POLARISED_NOISE_RATIO * np.asarray(spectrum)
