"""`skymuse sphere`: its readers, its outputs, its closed-form posterior, and resumption."""

import json
import shutil
from types import SimpleNamespace

import arviz
import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success
from spheres import (
    assert_unit_normal,
    build_band_mask,
    compute_cross_spectra,
    compute_pixel_rms,
    compute_quantile_z_scores,
    draw_alm,
    draw_full_sky_posterior,
    to_maps,
)

from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.sphere import _run as sphere_command
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields
from skymuse.inference import SpherePosterior
from skymuse.inference._almanac import record

NSIDE = 8
LMAX = 8
MAPS = np.random.default_rng(0).normal(size=(3, 192))
DRAWS_PATH = f"{sphere_command.CHECKPOINT_NAME}/{record.DRAWS_NAME}"


def read_maps(path, config=None, **flags):
    flags = {"noise_per_pixel": "1", "lmax": 8, "maps": path and [path]} | flags
    return read_fields(resolve_fields(SphereSettings.from_config(config, **flags)))[0]


def run_unconverged(sky, output_directory, *flags):
    """Return the error of a run that is too short to converge. It skips the plots, which are slow."""
    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sphere_command, "_PLOTS", {})
        return run_expecting_error(*sky.command, "--max-draws", 8, "--out", output_directory, *flags)


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    """A full sky of correlated T, E and B, saved in mK with a monopole, and the command that samples it."""
    random = np.random.default_rng(0)
    covariance = np.array([[30, 6, 2], [6, 8, 1], [2, 1, 2.0]])
    alm = draw_alm(random, covariance * (5 / (np.arange(LMAX + 1)[:, None, None] + 1)) ** 2)
    noise_rms = compute_pixel_rms(NSIDE, 1.0)
    signal = np.vstack([to_maps(alm[:1], NSIDE), to_maps(alm[1:], NSIDE)])
    maps = signal + noise_rms * random.normal(size=signal.shape)
    path = tmp_path_factory.mktemp("sky") / "sky.fits"
    healpy.write_map(path, maps / 1e3 + [[2725.0], [0], [0]], dtype=float, column_units="mK")
    flags = f"--noise-per-pixel {noise_rms / 1e3} --lmax {LMAX} --pixel-window none --bins 1 --q 0 --chains 2"
    return SimpleNamespace(signal=signal, maps=maps, command=["sphere", path, *flags.split()], random=random)


@pytest.fixture(scope="module")
def short_run(sky, tmp_path_factory):
    """The output directory of an uninterrupted run of 8 draws."""
    output_directory = tmp_path_factory.mktemp("short")
    message = run_unconverged(sky, output_directory)
    assert "did not converge" in message and "higher --max-draws" in message
    return output_directory


@pytest.fixture(scope="module")
def converged_run(short_run, tmp_path_factory):
    """The output directory of that run, after it is extended from its resolved settings."""
    output_directory = shutil.copytree(short_run, tmp_path_factory.mktemp("converged"), dirs_exist_ok=True)
    flags = ["--max-draws", 5000, "--min-ess", 400, "--out", output_directory, "--overwrite"]
    with jax.enable_x64(True):
        run_expecting_success("sphere", "--config", output_directory / "settings.toml", *flags)
    return output_directory


def test_unconverged_result_is_flagged_and_not_overwritten(sky, short_run):
    assert not SpherePosterior.load(short_run / "result.nc").converged
    assert "already holds" in run_unconverged(sky, short_run)


def test_killed_run_resumes_to_identical_result(sky, short_run, tmp_path, monkeypatch):
    def save_then_crash(self, state):
        if state.iteration == saved_iteration:
            self.save_state(state)
        if state.iteration == saved_iteration + 3:
            raise RuntimeError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(record.RunRecord, "save_if_due", save_then_crash)
        # The first crash is during warm-up, and the second after it.
        for saved_iteration in (15, 35):
            assert "killed" in run_unconverged(sky, tmp_path), saved_iteration
    assert "another seed" in run_unconverged(sky, tmp_path, "--seed", 1)
    assert "did not converge" in run_unconverged(sky, tmp_path)
    expected = SpherePosterior.load(short_run / "result.nc")
    assert SpherePosterior.load(tmp_path / "result.nc").tree.identical(expected.tree)


def test_overwrite_keeps_backup_of_mismatched_checkpoint(sky, short_run, tmp_path):
    shutil.copytree(short_run, tmp_path, dirs_exist_ok=True)
    assert "did not converge" in run_unconverged(sky, tmp_path, "--seed", 1, "--overwrite")
    backup = (tmp_path / "replaced-checkpoint" / record.DRAWS_NAME).read_bytes()
    assert backup == (short_run / DRAWS_PATH).read_bytes() != (tmp_path / DRAWS_PATH).read_bytes()


def test_extended_run_keeps_earlier_draws(short_run, converged_run):
    assert (converged_run / DRAWS_PATH).read_bytes().startswith((short_run / DRAWS_PATH).read_bytes())


def test_converged_run_writes_all_outputs(converged_run):
    assert all((converged_run / name).exists() for name in sphere_command.OUTPUT_NAMES)
    table = pd.read_csv(converged_run / "spectra.csv")
    assert list(table.columns[:7]) == ["spectrum", "ell", "median", "q16", "q84", "ess", "rhat"]
    assert table.spectrum.unique().tolist() == ["TT", "TE", "TB", "EE", "EB", "BB"] and table.ell.min() == 3
    np.testing.assert_allclose(table.dl_q84, table.q84 * table.ell * (table.ell + 1) / (2 * np.pi))
    assert table.ess.min() > 400 and table.rhat.max() < 1.05
    tree = arviz.from_netcdf(converged_run / "result.nc")
    assert tree.posterior["BB"].dims == ("chain", "draw", "ell")
    diagnostics = json.loads((converged_run / "diagnostics.json").read_text())
    assert diagnostics["fmi"] > 0.3 and 0.85 < diagnostics["median_hanson"] < 1.1


def test_spectra_match_closed_form_posterior(sky, converged_run):
    posterior = SpherePosterior.load(converged_run / "result.nc")
    measured_spectra = compute_cross_spectra(healpy.map2alm(sky.maps, LMAX))
    z_scores = []
    for index, ell in enumerate(posterior.ell):
        exact_draws = draw_full_sky_posterior(sky.random, measured_spectra[ell], ell, np.eye(3))
        for name, reference in zip(posterior.names, exact_draws.T, strict=True):
            z_scores.append(compute_quantile_z_scores(posterior.spectra[name][..., index], reference))
    assert_unit_normal(z_scores, "three correlated fields")


def test_healpy_reads_maps_with_calibrated_errors(sky, converged_run):
    mean, cards = healpy.read_map(converged_run / "mean.fits", field=None, h=True)
    posterior = SpherePosterior.load(converged_run / "result.nc")
    np.testing.assert_array_equal(mean, np.float32(list(posterior.mean.values())))
    header = dict(cards)
    assert [header[f"TTYPE{number}"] for number in (1, 2, 3)] == list(posterior.mean)
    assert (header["TUNIT3"], header["POLCCONV"], header["ORDERING"]) == ("uK", "COSMO", "RING")
    std = healpy.read_map(converged_run / "std.fits", field=None)
    assert ((sky.signal - mean) / std).std() == pytest.approx(1, abs=0.2)


def test_ordering_unit_and_convention_do_not_change_fields(tmp_path):
    is_kept = build_band_mask(4)
    healpy.write_map(
        tmp_path / "plain.fits", np.where(is_kept, MAPS, healpy.UNSEEN), dtype=float, column_units="uK"
    )
    healpy.write_map(
        tmp_path / "other.fits.gz",
        healpy.reorder(np.where(is_kept, [*MAPS * [[1], [1], [-1]], np.ones(192)], np.nan) / 1e6, r2n=True),
        nest=True,
        dtype=float,
        column_names=["I_Stokes", "Q_Stokes", "U_Stokes", "HITS"],
        column_units="K_CMB",
        extra_header=[("POLCCONV", "IAU")],
    )
    healpy.write_map(
        tmp_path / "partial.fits", np.where(is_kept, MAPS, healpy.UNSEEN), dtype=float, partial=True
    )
    healpy.write_map(tmp_path / "rms.fits", np.full(192, 1e-3), dtype=float, column_units="mK")
    expected_maps = read_maps(tmp_path / "plain.fits")
    for actual_maps in (
        read_maps(tmp_path / "other.fits.gz", noise_per_pixel="1e-6"),
        read_maps(tmp_path / "partial.fits", unit="uK", noise_per_pixel=f"1,{tmp_path / 'rms.fits'}"),
    ):
        for expected, actual in zip(expected_maps, actual_maps, strict=True):
            np.testing.assert_allclose(actual.compute_masked_maps(), expected.compute_masked_maps())
            np.testing.assert_allclose(actual.compute_inverse_noise(), is_kept[None].astype(float))


def test_noise_and_mask_columns_are_matched_to_fields(tmp_path):
    healpy.write_map(tmp_path / "sky.fits", MAPS, dtype=float, column_names=["I", "Q", "U"])
    healpy.write_map(tmp_path / "rms.fits", np.outer([7, 8, 5.0], np.ones(192)), column_names=["Q", "U", "I"])
    healpy.write_map(
        tmp_path / "mask.fits", [np.ones(192), *np.tile(build_band_mask(4), (2, 1)).astype(float)]
    )
    healpy.write_map(tmp_path / "cov.fits", np.ones(192), column_names=["II_COV"])
    files = {"noise_per_pixel": str(tmp_path / "rms.fits"), "mask": str(tmp_path / "mask.fits")}
    temperature, polarisation = read_maps(tmp_path / "sky.fits", **files)
    np.testing.assert_allclose(temperature.compute_inverse_noise(), 1 / 5)
    np.testing.assert_allclose(
        polarisation.compute_inverse_noise(), np.outer([1 / 7, 1 / 8], build_band_mask(4))
    )
    with pytest.raises(ValueError, match="variances"):
        read_maps(tmp_path / "sky.fits", noise_per_pixel=str(tmp_path / "cov.fits"))


def test_shear_noise_is_computed_from_counts(tmp_path):
    healpy.write_map(tmp_path / "shear.fits", MAPS[:2], dtype=float, column_names=["g1", "g2"])
    healpy.write_map(tmp_path / "counts.fits", 9 * build_band_mask(4), dtype=np.int32)
    (tmp_path / "run.toml").write_text(
        '[[fields]]\nfile = "shear.fits"\ncounts = "counts.fits"\ndispersion = 0.3\n'
    )
    flags = {"config": tmp_path / "run.toml", "noise_per_pixel": None}
    with pytest.raises(ValueError, match="--convention"):
        read_maps(None, **flags)
    (shear,) = read_maps(None, convention="west-north", **flags)
    np.testing.assert_allclose(shear.compute_inverse_noise()[0], 10 * build_band_mask(4))
    healpy.write_map(tmp_path / "cmb.fits", MAPS, dtype=float)
    mixed_flags = {
        "maps": [tmp_path / "cmb.fits", tmp_path / "shear.fits"],
        "counts": str(tmp_path / "counts.fits"),
    }
    _, polarisation, shear = read_maps(None, dispersion="0.3", convention="iau", **mixed_flags)
    assert (polarisation.convention, shear.convention, shear.is_observed.all()) == ("healpix", "iau", False)


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (["A", "B", "C"], {}, "unclear"),
        (["A", "B", "C"], {"kind": "shear"}, "unclear"),
        (["A", "B", "C"], {"kind": "density"}, "unclear"),
        (["I", "Q", "U"], {"noise_per_pixel": "1,2,3"}, "one for each field"),
        (["I", "Q", "U"], {"noise_per_pixel": None}, "--noise-per-pixel"),
        (["I", "Q", "U"], {"unit": "Jy"}, "unknown unit"),
        (["I", "Q", "U"], {"unit": "K"}, "right --unit"),
        (["I", "Q", "V"], {}, "unclear"),
    ],
)
def test_ambiguous_files_are_rejected(tmp_path, names, flags, message):
    healpy.write_map(tmp_path / "sky.fits", MAPS, dtype=float, column_names=names)
    with pytest.raises(ValueError, match=message):
        read_maps(tmp_path / "sky.fits", **flags)


@pytest.mark.parametrize(
    "names",
    [["TEMPERATURE", "STOKES_Q", "STOKES_U"], ["Q", "U", "I"], ["INTENSITY", "Q", "U"], ["SIGNAL", "Q", "U"]],
)
def test_stokes_columns_are_found_by_name(tmp_path, names):
    columns = MAPS[[1, 2, 0]] if names[0] == "Q" else MAPS
    healpy.write_map(tmp_path / "sky.fits", columns, dtype=float, column_names=names)
    np.testing.assert_array_equal(
        np.vstack([sky.compute_masked_maps() for sky in read_maps(tmp_path / "sky.fits")]), MAPS
    )


def test_mask_columns_are_matched_by_name_and_never_by_order(tmp_path):
    masks = [build_band_mask(4, width) for width in (0.2, 0.4, 0.6)]
    sky_path = tmp_path / "sky.fits"
    auxiliary_path = tmp_path / "a, b.fits"
    names = [*"IQU", "PMASK", "TMASK"]
    healpy.write_map(sky_path, [*MAPS, masks[1], masks[0]], dtype=float, column_names=names)
    fields = read_maps(sky_path, mask=str(sky_path))
    np.testing.assert_array_equal([field.is_observed for field in fields], masks[:2])
    healpy.write_map(sky_path, MAPS, dtype=float, overwrite=True)
    healpy.write_map(auxiliary_path, masks, dtype=np.uint8, column_names=["GAL020", "GAL040", "GAL070"])
    with pytest.raises(ValueError, match="which of GAL020"):
        read_maps(sky_path, mask=str(auxiliary_path))
    healpy.write_map(auxiliary_path, np.ones((3, 192)), column_names=["II", "QQ", "UU"], overwrite=True)
    with pytest.raises(ValueError, match="variances"):
        read_maps(sky_path, noise_per_pixel=str(auxiliary_path))


@pytest.mark.parametrize(("blank", "pixel_count"), [(0, 200), (-9999, 4), (9, 200)])
def test_undeclared_blank_values_are_rejected(tmp_path, blank, pixel_count):
    values = np.random.default_rng(0).normal(size=12 * 32**2)
    values[100 : 100 + pixel_count] = blank
    healpy.write_map(path := tmp_path / "sky.fits", values, column_units="uK")
    for command in (["sphere", "--noise-per-pixel", 1, "--lmax", 8], ["ilc", "--beam-arcmin", 1]):
        assert f"exactly {blank} where" in run_expecting_error(*command, path, "--out", tmp_path / command[0])


def test_default_healpy_names_do_not_reorder_noise_of_density_fields(tmp_path):
    healpy.write_map(tmp_path / "bins.fits", MAPS, dtype=float, column_names=["D1", "D2", "D3"])
    healpy.write_map(tmp_path / "rms.fits", np.outer([1, 2, 4.0], np.ones(192)))
    (config := tmp_path / "run.toml").write_text(
        '[[fields]]\nfile = "bins.fits"\nkind = "density"\ncolumns = "D1,D2,D3"\nnoise_per_pixel = "rms.fits"'
    )
    assert [sky.noise[0] for sky in read_maps(None, config, noise_per_pixel=None)] == [1, 2, 4]
