"""The units, labels and panels that several figures share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator

from skymuse.inference._muse.chi_squared import compute_error_scales
from skymuse.model._sky.spectra import B_MODES, CMB, CROSS, E_MODES, FOREGROUND, POTENTIAL

_UNITLESS_D_ELL_LABEL = r"$\ell(\ell+1)C_\ell/2\pi$"
D_ELL_LABEL = rf"{_UNITLESS_D_ELL_LABEL}  [$\mu$K$^2$]"
_CONVERGENCE_LABEL = r"$10^7\,C_L^{\kappa\kappa}$"
_SPECTRUM_TITLES = {
    CMB: "Unlensed temperature",
    POTENTIAL: "Lensing",
    FOREGROUND: "Foreground",
    E_MODES: "Unlensed EE",
    CROSS: "Unlensed TE",
    B_MODES: "Unlensed BB",
}
_MAX_CURVE_POINTS = 150


def get_spectrum_title(spectrum: str) -> str:
    """Return the panel title of the spectrum named `spectrum`."""
    return _SPECTRUM_TITLES.get(spectrum, spectrum)


def get_power_label(spectrum: str = CMB, is_microkelvin: bool = True) -> str:
    """Return the axis label of the quantity that `compute_power_factor` converts `spectrum` to."""
    if spectrum == POTENTIAL:
        return _CONVERGENCE_LABEL
    return D_ELL_LABEL if is_microkelvin else _UNITLESS_D_ELL_LABEL


def compute_power_factor(ell: np.ndarray, spectrum: str = CMB) -> np.ndarray:
    """Return the factor from C_l to D_l, or to 1e7 C_L of the convergence if `spectrum` is the potential."""
    if spectrum == POTENTIAL:
        return 1e7 * (ell * (ell + 1.0) / 2) ** 2
    return ell * (ell + 1.0) / (2 * np.pi)


def compute_binned_d_ell(ell: np.ndarray, c_ell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean multipole and the mean D_l of at most 150 bins, from the values `c_ell` at `ell`."""
    curve = np.stack([ell, c_ell * compute_power_factor(ell)])
    bins = np.array_split(curve, min(ell.size, _MAX_CURVE_POINTS), axis=1)
    centres, d_ell = np.transpose([points.mean(axis=1) for points in bins])
    return centres, d_ell


def format_band_labels(frequencies_ghz: Sequence[float], band_count: int) -> list[str]:
    """Return a legend label for each band: its frequency, or its number if `frequencies_ghz` is empty."""
    if len(frequencies_ghz):
        return [f"{frequency:g} GHz" for frequency in frequencies_ghz]
    return [f"band {index + 1}" for index in range(band_count)]


def format_log_multipole_axis(axes: Axes) -> None:
    """Make the x axis a logarithmic axis of the lensing multipole."""
    axes.set(xlabel="$L$", xscale="log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")


def draw_matrix_panel(
    axes: Axes, matrix: np.ndarray, title: str, ticks: Sequence[float], tick_labels: Sequence[str]
) -> AxesImage:
    """Draw the square `matrix` with each M_ij divided by sqrt(|M_ii M_jj|), and return the image."""
    norms = compute_error_scales(np.abs(matrix))
    image = axes.imshow(matrix / np.outer(norms, norms), cmap="RdBu_r", vmin=-1, vmax=1)
    font_size = "small" if len(ticks) <= 10 else "x-small"
    axes.set_xticks(ticks, tick_labels, rotation=90, fontsize=font_size, parse_math=False)
    axes.set_yticks(ticks, tick_labels, fontsize=font_size, parse_math=False)
    axes.set_title(title)
    return image
