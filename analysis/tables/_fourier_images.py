"""Noise spectra and transfer functions on a map's Fourier modes, whose headers are read as a table's are."""

from pathlib import Path

import numpy as np
import pandas as pd

from skymuse.analysis._io.images import Image
from skymuse.analysis._io.labels import MapQuantity
from skymuse.analysis._io.units import compute_unit_factor
from skymuse.analysis.tables._beams import parse_amplitudes
from skymuse.analysis.tables._files import Column, TableFile, build_column, format_metadata
from skymuse.analysis.tables._quantities import parse_quantity
from skymuse.analysis.tables._spectra import SpectrumKind, parse_spectrum


def read_noise_image(path: Path, kind: SpectrumKind, is_polarised: bool = False) -> np.ndarray:
    """Return the noise spectrum of T, or of E and B, in uK^2 sr, with the shape of the image at `path`."""
    image, table, column = _open_as_table(path, "noise spectrum", is_polarised)
    is_amplitude = image.quantity in (MapQuantity.RMS, MapQuantity.DEPTH)
    has_amplitude_unit = compute_unit_factor(column.unit, "uK rad") is not None
    is_power = image.quantity in (None, MapQuantity.VARIANCE)
    if not (is_power or (is_amplitude and has_amplitude_unit)):
        raise ValueError(f"{path} holds {image.quantity}, by its header: give C_l in uK^2 sr")
    if parse_quantity(column).symbol not in ("", "c", "n"):
        raise ValueError(f"{path} holds {column.label!r}, by its header: give C_l in uK^2 sr")
    return parse_spectrum(table, column, kind, is_polarised).reshape(image.shape[-2:])


def read_transfer_image(path: Path, is_polarised: bool = False) -> np.ndarray:
    """Return the transfer function of T, or of Q and U, as a ratio of amplitudes, with the image's shape."""
    image, table, column = _open_as_table(path, "transfer function", is_polarised)
    # A binary filter is a mask in Fourier space.
    if image.quantity not in (None, MapQuantity.MASK) or parse_quantity(column).symbol in ("c", "d", "n"):
        raise ValueError(
            f"{path} holds {image.quantity or repr(column.label)}, by its header: give a ratio of amplitudes"
        )
    return parse_amplitudes(table, column).reshape(image.shape[-2:])


def _open_as_table(path: Path, role: str, is_polarised: bool) -> tuple[Image, TableFile, Column]:
    """Return an image, and its temperature or only plane as one column, named by EXTNAME and BTYPE."""
    image = Image.from_source(path)
    if is_polarised and image.plane_shape:
        raise ValueError(f"{path} has shape {image.shape}: give one image as the {role} of both Q and U")
    values = image.read_plane(0 if is_polarised else image.select_auxiliary_plane(role))
    label = " ".join(filter(None, map(image.metadata.get, ("extname", "btype", "quantity"))))
    # Neither quantity is a temperature, so uK was copied from the map's header, and rescales nothing.
    has_map_unit = image.quantity is None and compute_unit_factor(image.unit, "uK") == 1
    metadata = {key: value for key, value in image.metadata.items() if key not in ("bunit", "unit", "units")}
    column = build_column(path, label, pd.Series(values.ravel()), "" if has_map_unit else image.unit)
    if parse_quantity(column).field not in ("", "tt") and not (image.stokes or is_polarised):
        raise ValueError(f"{path} holds {column.label!r}, by its header: give the temperature's {role}")
    return image, TableFile(path, [column], metadata, format_metadata(image.metadata)), column
