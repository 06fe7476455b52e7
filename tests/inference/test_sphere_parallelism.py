"""Almanac's chains give the same draws in batches, and on several processes."""

import sys
from pathlib import Path

import healpy
import numpy as np
import pandas as pd
import pytest
import sphere_chains
from clusters import run_slurm_tasks
from commands import run_expecting_success

from skymuse.inference import SpherePosterior
from skymuse.inference._almanac import chains

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("float64")]


def test_batched_chains_match_single_chains(monkeypatch):
    expected = sphere_chains.run_chains(8)
    monkeypatch.setattr(chains, "choose_batch_size", lambda *_: 2)
    actual = sphere_chains.run_chains(8)
    np.testing.assert_allclose(actual.spectra["DD"], expected.spectra["DD"], rtol=1e-5)
    np.testing.assert_allclose(actual.mean["DENSITY"], expected.mean["DENSITY"], atol=1e-5)


def test_run_resumed_on_two_processes_and_then_on_one_matches_uninterrupted_run(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    sphere_chains.run_chains(4, checkpoint)
    run_slurm_tasks([sys.executable, sphere_chains.__file__, tmp_path / "out", checkpoint, "8"])
    results = [(SpherePosterior.load(tmp_path / f"out{rank}.nc"), 8) for rank in range(2)]
    for actual, draw_count in [*results, (sphere_chains.run_chains(12, checkpoint), 12)]:
        expected = sphere_chains.run_chains(draw_count)
        np.testing.assert_array_equal(actual.spectra["DD"], expected.spectra["DD"])
        np.testing.assert_array_equal(actual.std["DENSITY"], expected.std["DENSITY"])


def test_distributed_command_writes_the_outputs_of_one_process(tmp_path):
    random, size = np.random.default_rng(0), 12 * 4**2
    healpy.write_map(
        tmp_path / "shear.fits", random.normal(0, 0.01, (2, size)), column_names=["g1", "g2"], dtype=float
    )
    healpy.write_map(tmp_path / "mask.fits", np.arange(size) < 0.8 * size, dtype=float)
    arguments = [
        "sphere",
        tmp_path / "shear.fits",
        "--mask",
        tmp_path / "mask.fits",
        "--convention",
        "healpix",
    ]
    arguments += ["--noise-per-pixel", "0.007", "--lmax", "6", "--min-ess", "10", "--out"]
    run_slurm_tasks(
        [Path(sys.executable).with_name("skymuse"), *arguments, tmp_path / "two", "--distributed"]
    )
    run_expecting_success(*arguments, tmp_path / "one")
    for name in ("spectra.csv", "bandpowers.csv"):
        pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / each / name) for each in ("one", "two")))
