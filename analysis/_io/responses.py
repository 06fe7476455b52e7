"""The FITS extension that stores a map's `MapResponse`."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from skymuse.analysis._io.fits_files import open_fits
from skymuse.model import MapResponse

RESPONSE = "RESPONSE"
FORMAT_VERSION = 1
_OPTIONAL_TABLES = ("noise", "foreground", "noise_pol", "foreground_pol")


def tabulate_response(response: MapResponse) -> dict[str, np.ndarray]:
    """Return the multipoles and each table that `response` has, by column name."""
    tables = {name: getattr(response, name) for name in ("transfer", *_OPTIONAL_TABLES)}
    tables |= {f"weight_{band}": weights for band, weights in enumerate(response.weights, 1)}
    if response.weights_pol is not None:
        tables |= {f"pol_weight_{band}": weights for band, weights in enumerate(response.weights_pol, 1)}
    defined_tables = {name: table for name, table in tables.items() if table is not None}
    return {"ell": np.arange(response.transfer.size), **defined_tables}


def build_response_hdu(response: MapResponse) -> fits.BinTableHDU:
    """Return the extension that stores `response`."""
    hdu = fits.BinTableHDU(Table(tabulate_response(response)), name=RESPONSE)
    hdu.header["SKYMUSE"] = FORMAT_VERSION, "format version"
    hdu.header["FLUXCUT"] = response.flux_cut_mjy, "mJy at 150 GHz"
    hdu.header["MASSCUT"] = response.mass_cut_msun, "M500c in solar masses"
    hdu.header["CUTSDONE"] = response.has_known_cuts, "whether the mask was made by those cuts"
    if response.is_flat:
        hdu.header["FLATWIN"] = response.flat_window, "pixel window of flat bands"
    for band, frequency in enumerate(response.frequencies_ghz or (), 1):
        hdu.header[f"FREQ{band}"] = frequency, "GHz"
    return hdu


def read_response(path: Path) -> MapResponse:
    """Read the response that `build_response_hdu` stored in the file at `path`."""
    with open_fits(path) as hdus:
        if RESPONSE not in hdus or "SKYMUSE" not in hdus[RESPONSE].header:
            raise ValueError(f"{path} has no {RESPONSE} table of the kind that `skymuse ilc` writes")
        header, data = hdus[RESPONSE].header, hdus[RESPONSE].data
        if header["SKYMUSE"] > FORMAT_VERSION:
            raise ValueError(f"{path} is in a newer format: upgrade skymuse")
        columns = {name: np.array(data[name], float) for name in data.names}
    weights, weights_pol = (
        np.reshape([columns[name] for name in columns if name.startswith(prefix)], (-1, len(data)))
        for prefix in ("weight_", "pol_weight_")
    )
    return MapResponse(
        columns["transfer"],
        weights,
        columns.get("noise"),
        columns.get("foreground"),
        tuple(header["FREQ*"].values()) or None,
        header["FLUXCUT"],
        header["MASSCUT"],
        header["CUTSDONE"],
        header.get("FLATWIN"),
        weights_pol if len(weights_pol) else None,
        columns.get("noise_pol"),
        columns.get("foreground_pol"),
    )
