"""The tables of a cosmology's best fit."""

from pathlib import Path

import numpy as np
import pandas as pd
from jax import Array

from skymuse.analysis.bandpowers import D_ELL_COLUMNS, get_intercept, tabulate_bandpowers
from skymuse.inference import Likelihood
from skymuse.inference._likelihood import CosmologyPosterior
from skymuse.inference._likelihood.bandpowers import FIT_THEORY
from skymuse.inference._likelihood.tables import add_d_ell_columns

BEST_FIT_BANDPOWERS_NAME = "best_fit.csv"
BEST_FIT_SPECTRA_NAME = "best_fit_spectra.csv"


def predict_best_bandpowers(likelihood: Likelihood, posterior: CosmologyPosterior) -> list[Array]:
    """Return the bandpowers of the best fit, with its gains and beam errors, for each measurement."""
    nuisances = {name: posterior.best_fit[name] for name in likelihood.nuisances}
    return likelihood.predict_bandpowers(posterior.spectra, nuisances)


def write_best_fit(likelihood: Likelihood, posterior: CosmologyPosterior, directory: Path) -> None:
    """Write the measured bandpowers beside those of the best fit, and its C_l at every multipole."""
    tables = []
    predictions = predict_best_bandpowers(likelihood, posterior)
    for number, (measurement, predicted) in enumerate(
        zip(likelihood.measurements, predictions, strict=True), 1
    ):
        table = tabulate_bandpowers(measurement.gaussian)
        # A lensing fit's TT is the theory's unlensed_TT.
        theory_names = {
            name: key for name, (key, _) in FIT_THEORY.items() if key in measurement.windows.pairs
        }
        best_fit = np.asarray(predicted) + get_intercept(measurement.gaussian)
        table = table.assign(spectrum=table.spectrum.replace(theory_names), best_fit=best_fit)
        table.insert(0, "result", number)
        tables.append(table)
    table = add_d_ell_columns(pd.concat(tables), "ell", D_ELL_COLUMNS | {"dl_best_fit": "best_fit"})
    table.to_csv(directory / BEST_FIT_BANDPOWERS_NAME, index=False)
    spectra = pd.DataFrame({name: pd.Series(np.asarray(cl)) for name, cl in posterior.spectra.items()})
    spectra.to_csv(directory / BEST_FIT_SPECTRA_NAME, index_label="ell", float_format="%.6g")
