"""Readers of text, ECSV and FITS tables. Each raises a `ValueError` that names the file and the cause."""

from skymuse.analysis.tables._beams import read_beam, read_modes, read_transfer_function
from skymuse.analysis.tables._files import read_table
from skymuse.analysis.tables._redshifts import read_redshifts
from skymuse.analysis.tables._spectra import read_by_multipole

__all__ = [
    "read_beam",
    "read_by_multipole",
    "read_modes",
    "read_redshifts",
    "read_table",
    "read_transfer_function",
]
