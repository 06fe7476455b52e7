"""Output of flat maps as FITS images."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from jax.typing import ArrayLike

from skymuse.analysis._creator import CREATOR
from skymuse.analysis._io.labels import FRAME_KEYWORD
from skymuse.analysis._io.responses import RESPONSE, build_response_hdu
from skymuse.model import MapResponse
from skymuse.model._defaults import StokesConvention, StokesFrame

KEEP = "KEEP"


def build_map_header(
    wcs: WCS | None, unit: str, stokes: str = "T", stokes_frame: StokesFrame | None = "grid"
) -> fits.Header:
    """Return the header of a map, or of a stack of maps, whose axis before the rows is a polarised `stokes`.

    Its cards state COSMO signs, and `stokes_frame` unless that is None.
    """
    header = fits.Header() if wcs is None else wcs.to_header(relax=True)
    header["BUNIT"] = unit
    if stokes != "T":
        header.remove("WCSAXES", ignore_missing=True)
        header.update(CTYPE3="STOKES", CRPIX3=1.0, CRVAL3=1.0 + "TQU".index(stokes[0]), CDELT3=1.0)
        header["POLCCONV"] = "COSMO", "the sign convention of HEALPix"
        if stokes_frame is not None:
            header[FRAME_KEYWORD] = stokes_frame == "grid", "whether Q and U refer to the grid, not north"
    return header


def write_map(
    path: Path | BinaryIO,
    pixels: ArrayLike,
    wcs: WCS | None,
    unit: str,
    description: str,
    stokes: str = "T",
    stokes_frame: StokesFrame | None = "grid",
    convention: StokesConvention | None = None,
) -> None:
    """Write `pixels` as a float32 primary image under `build_map_header`, with `description` as a comment.

    A polarised `pixels` has COSMO signs. With the `convention` "iau", its U is negated in the file.
    """
    header = build_map_header(wcs, unit, stokes, stokes_frame)
    pixels = np.array(pixels, np.float32)
    if stokes != "T" and convention == "iau":
        header["POLCCONV"] = "IAU", "the sign convention of the IAU"
        pixels[..., -1, :, :] *= -1
    header["CREATOR"] = CREATOR
    header.add_comment(description)
    fits.writeto(path, pixels, header)


def write_patch(
    path: Path,
    pixels: np.ndarray,
    keep: np.ndarray,
    wcs: WCS | None,
    response: MapResponse,
    stokes: str,
    stokes_frame: StokesFrame | None,
) -> None:
    """Write a map in uK, with its mask and response in the extensions that `read_map` reads."""
    write_map(
        path,
        pixels,
        wcs,
        "uK",
        f"Its mask is {KEEP}, and its transfer function {RESPONSE}.",
        stokes,
        stokes_frame,
    )
    with fits.open(path, "append") as hdus:
        hdus.append(fits.ImageHDU(np.asarray(keep, np.uint8), wcs and wcs.to_header(), KEEP))
        hdus.append(build_response_hdu(response))
