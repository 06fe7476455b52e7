"""Checks of HEALPix maps and masks, shared by the commands and the Python API.

All arrays are in RING order. The statistics use samples of bounded size, so only the search for outliers
reads every pixel.
"""

from skymuse.model._healpix_checks.apodisation import TaperSample, sample_taper
from skymuse.model._healpix_checks.maps import check_map
from skymuse.model._healpix_checks.masks import check_mask
from skymuse.model._healpix_checks.ordering import check_ordering

__all__ = ["TaperSample", "check_map", "check_mask", "check_ordering", "sample_taper"]
