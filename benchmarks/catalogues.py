"""Print the CPU time to read source catalogues of increasing size, as CSV and as FITS."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from astropy.table import Table

from skymuse.analysis._ilc.catalogues import read_sources
from skymuse.analysis._settings.ilc import IlcSettings

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for row_count in (10**4, 10**5, 10**6):
        table = Table(rng.uniform(0, 90, (row_count, 3)), names=["ra", "dec", "flux_mjy"])
        for name in ("sources.csv", "sources.fits"):
            with TemporaryDirectory() as directory:
                table.write(path := Path(directory) / name)
                start = process_time()
                read_sources(path, IlcSettings(), "G")
                print(f"{name}, {row_count} rows: {process_time() - start:.2f} s")
