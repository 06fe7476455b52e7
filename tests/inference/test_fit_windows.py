"""The windows of a lensing fit, for models with further components and sampled operators."""

from types import SimpleNamespace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from skymuse.inference._lensing.gaussian.forecast import compute_bin_ranges
from skymuse.inference._likelihood.from_fit import build_window_group
from skymuse.model import FlatSky, Instrument, LensingModel, SkyComponent, operators

GRID = FlatSky((64, 64), 2.25)
ELL = np.arange(10_001)
CIB = 8.4e-6 * (np.maximum(ELL, 80) / 3000) ** -1.2 * (ELL > 1)


def scale_by_level(fiducial):
    return fiducial * numpyro.sample("level", dist.Normal(1, 0.1))


def sample_history():
    numpyro.sample("decoupled", dist.Uniform(0, 2))
    anisotropic = np.exp(-((GRID.lx / 8000) ** 2) - (GRID.ly / 12_000) ** 2)
    return [operators.Filter(anisotropic), operators.Filter(numpyro.sample("gain", dist.Normal(1, 0.01)))]


@pytest.mark.parametrize(
    ("options", "further_names"),
    [
        ({"components": [SkyComponent("CIB", CIB)]}, []),
        ({"components": [SkyComponent("CIB", CIB, spectrum=scale_by_level)]}, ["level"]),
        ({"components": [SkyComponent("CIB", CIB, spectrum=lambda fiducial: fiducial)]}, []),
        ({"history": sample_history}, ["decoupled", "gain"]),
    ],
    ids=["binned", "prior", "fixed", "gain"],
)
def test_windows_map_expansion_spectra_to_expansion_point(options, further_names):
    model = LensingModel(GRID, Instrument(4.0, 1.3), periodic=True, foreground_shape="fixed", **options)
    names = [row.name for row in compute_bin_ranges(model)] + further_names
    point = np.linspace(0.9, 1.1, len(names))
    record = SimpleNamespace(
        names=names,
        solver="data-space",
        expansion_point=point,
        solver_settings={"hardening_slopes": [0.0, 2.0]},
    )
    group = build_window_group(model, SimpleNamespace(names=names, record=record))
    predicted = (group["window"] * group["expansion_spectra"]).sum(("spectrum", "multipole"))
    np.testing.assert_allclose(predicted, point[: predicted.size], rtol=1e-4)
    assert list(group.get("instrument_parameter", [])) == [name for name in further_names if name == "gain"]
