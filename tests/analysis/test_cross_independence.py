"""The refusal of cross-spectra beside another result of the same sky."""

from dataclasses import replace

import numpy as np
import pytest

from skymuse.analysis.cosmology._results import StoredSpectra, check_independence, open_stored_spectra
from skymuse.inference import ConvergencePairs, Tracer, cross_correlate
from skymuse.inference._storage.formats import compute_digest
from skymuse.model import HealpixSky, SphereMap

MAPS = np.random.default_rng(0).normal(0, 0.1, (12, 768)).astype(np.float32)


@pytest.fixture(scope="module")
def spectra():
    pairs = ConvergencePairs(HealpixSky(8), MAPS[0], np.ones(768), MAPS[2:], MAPS[2:], np.array([[0, 16]]))
    pairs = replace(pairs, map_digest="first", footprint="north", stokes="T")
    return cross_correlate(pairs, Tracer("density", MAPS[1]), edges=[4, 12])


def store_spectra(path, spectra):
    spectra.save(path)
    with open_stored_spectra(path) as stored:
        return stored


@pytest.mark.parametrize("values", [MAPS[1], MAPS[1:2].astype(float)])
def test_tracer_of_a_sphere_result_is_rejected(spectra, values, tmp_path):
    cross = store_spectra(tmp_path / "cross.npz", spectra)
    sphere = StoredSpectra(cross.result, {compute_digest(SphereMap("density", values, 1.0).values)})
    with pytest.raises(ValueError, match="share a map"):
        check_independence([sphere, cross], None)


@pytest.mark.parametrize("changes", [{}, {"stokes": "QU", "tracer_digests": np.array(["other"])}])
def test_cross_spectra_are_combined_only_on_different_footprints(spectra, changes, tmp_path):
    first = store_spectra(tmp_path / "first.npz", spectra)
    other = replace(spectra, map_digest="second", **changes)
    with pytest.raises(ValueError, match="share a map"):
        check_independence([first, store_spectra(tmp_path / "second.npz", other)], None)
    check_independence(
        [first, store_spectra(tmp_path / "third.npz", replace(other, footprint="south"))], None
    )
