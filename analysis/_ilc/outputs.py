"""The file names, summary files and notes of `skymuse ilc`, for flat and HEALPix maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from skymuse.analysis._commands.outputs import render_png
from skymuse.analysis._ilc.bands import compute_beam_fwhm
from skymuse.analysis._ilc.parts import IlcPart, merge_responses
from skymuse.analysis._ilc.plots import plot_ilc
from skymuse.analysis._io.responses import tabulate_response
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.model._geometry.flat_sky import ARCMIN

MAP_FILE = "ilc.fits"
MASK_FILE = "ilc_mask.fits"
OUTPUT_FILES = (MAP_FILE, MASK_FILE, "ilc.csv", "ilc.png", "ilc_settings.toml")
_REPORTED_ELL = 3000


def write_summary(directory: Path, settings: IlcSettings, parts: Sequence[IlcPart], notes: list[str]) -> None:
    """Write the table, the figure, and the settings with `notes` as comments."""
    columns = tabulate_response(merge_responses(parts))
    for part in parts:
        columns["effective_beam" if part.stokes == "T" else "effective_beam_pol"] = _compute_effective_beam(
            part
        )
    pd.DataFrame(columns).to_csv(directory / "ilc.csv", index=False)
    (directory / "ilc.png").write_bytes(render_png(plot_ilc(parts), dpi=130))
    settings.write_toml(directory / "ilc_settings.toml", notes)


def describe_effective_instrument(part: IlcPart, pixel_window: np.ndarray) -> list[str]:
    """Return lines that give the weights, effective beam and noise level at one multipole."""
    response = part.response
    ell = min(_REPORTED_ELL, response.max_multipole * 2 // 3)
    beam = _compute_effective_beam(part)
    weights = ", ".join(f"{weight:.3f}" for weight in response.weights[:, ell])
    fwhm_arcmin = compute_beam_fwhm(beam, ell)
    subject = "the weights" if part.stokes == "T" else f"the weights of {part.label}"
    text = f"At l = {ell} {subject} are {weights}, and the effective beam is {fwhm_arcmin:.2f} arcmin"
    if response.noise is None:
        return [text, "No noise was given, so `skymuse fit` will need this map's own: see --noise-uk-arcmin"]
    noise = np.sqrt(response.noise[ell]) / response.transfer[ell] * (beam * pixel_window)[ell] / ARCMIN
    return [f"{text} with {noise:.2f} uK-arcmin of noise"]


def _compute_effective_beam(part: IlcPart) -> np.ndarray:
    return np.sum(part.response.weights * part.bands.beams, axis=0)
