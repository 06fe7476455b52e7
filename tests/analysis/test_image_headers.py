"""The units, quantities and Stokes parameters in the headers of flat images."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.wcs import WCS

from skymuse.analysis.maps import read_map
from skymuse.analysis.tables._fourier_images import read_noise_image, read_transfer_image

T, Q, U, V = np.random.default_rng(0).normal(0, 100, (4, 20, 30))
CARDS = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -2 / 60, "CDELT2": 2 / 60, "BUNIT": "uK"}


def write_images(path, *images, primary=()):
    """Write an extension for each pair of an array and header cards."""
    hdus = [fits.ImageHDU(np.array(pixels), fits.Header(CARDS | cards)) for pixels, cards in images]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary)), *hdus]).writeto(path, overwrite=True)
    return path


def read_noise(path):
    return read_noise_image(path, "noise")


def build_stokes_cards(first, step=1, axis=3):
    return {f"CTYPE{axis}": "STOKES", f"CRPIX{axis}": 1, f"CRVAL{axis}": first, f"CDELT{axis}": step}


@pytest.mark.parametrize(
    "images",
    [
        [([T, Q, U, V], build_stokes_cards(1))],
        [([U, Q, T], build_stokes_cards(3, -1))],
        [([[T], [Q]], build_stokes_cards(1, axis=4) | {"CTYPE3": "FREQ"})],
        [([[Q, T]], build_stokes_cards(2, -1) | {"CTYPE4": "FREQ"})],
        [(T, build_stokes_cards(1))],
        [(Q, {"POLTYPE": "Q"}), (T, {"POLTYPE": "T"})],
        [(Q, {"EXTNAME": "Q_STOKES"}), (T, {"EXTNAME": "Stokes I"})],
        [(Q, {"EXTNAME": "Q_150"}), (T, {"EXTNAME": "T_150"})],
        [(Q, {"EXTNAME": "Q150"}), (T, {"EXTNAME": "COADD_V2"})],
        [(Q, {"EXTNAME": "T_RMS"}), (T, {"EXTNAME": "T_SPLIT_B"})],
        [([Q, U, T], {"STOKES": "Q,U,I"})],
        [(T / 1000, {"BUNIT": "", "UNITS": "Tcmb"})],
    ],
)
def test_temperature_is_found_by_its_label(tmp_path, images):
    np.testing.assert_allclose(read_map(write_images(tmp_path / "map.fits", *images)).pixels, T)


@pytest.mark.parametrize(
    ("pixels", "cards", "message"),
    [
        ([Q], build_stokes_cards(2), "Stokes Q"),
        (U, build_stokes_cards(3), "Stokes U"),
        ([Q, U / 20, V / 20], build_stokes_cards(2), "Stokes Q, U, V"),
        ([T, Q, U], build_stokes_cards(0), "STOKES axis"),
        (Q, {"POLTYPE": "Q"}, "Stokes Q"),
        (U, {"EXTNAME": "U_POLARISATION"}, "Stokes U"),
        (Q, {"STOKES": "Q"}, "Stokes Q"),
        (T, {"EXTNAME": "IVAR"}, "a weight"),
        (T, {"EXTNAME": "KAPPA_MAP"}, "a lensing field"),
        (T, {"BTYPE": "rms"}, "an rms"),
        (T, {"ISWEIGHT": True}, "a weight"),
        (Q, {"STOKES": 2}, "Stokes Q"),
        (Q, {"STOKES": -5}, "Stokes XX"),
        (Q, {"EXTNAME": "CMB_E", "BTYPE": "Intensity"}, "Stokes E"),
        (U, {"EXTNAME": "coadd U 150GHz"}, "Stokes U"),
        (T, {"EXTNAME": "KAPPA_MV"}, "a lensing field"),
        (T, {"EXTNAME": "NOISE_RMS"}, "an rms"),
        (T, {"EXTNAME": "T_HITMAP"}, "hit counts"),
        (T, {"APODIZED": True}, "APODIZED"),
        (T, {"TEMPTYPE": "ANTENNA"}, "not thermodynamic"),
        (T, {"WEIGHTED": True}, "lacks the weights"),
        (T, {"BUNIT": "uK_RJ"}, "not thermodynamic"),
        (T, {"BUNIT": "MJy/sr"}, "not thermodynamic"),
        (T, {"CD1_1": -1 / 60, "CD2_2": 1 / 60, "PC1_1": 1.0}, "disagree"),
    ],
)
def test_another_quantity_is_rejected_as_a_map_or_a_split(tmp_path, pixels, cards, message):
    path = write_images(tmp_path / "other.fits", (pixels, cards))
    with pytest.raises(ValueError, match=rf"other\.fits.*{message}"):
        read_map(path, unit="uK")
    with pytest.raises(ValueError, match=rf"other\.fits.*{message}"):
        read_map(write_images(tmp_path / "map.fits", (T, {}))).read_maps([path], "split")


@pytest.mark.parametrize(
    ("primary", "message"),
    [
        ({"POLTYPE": "Q"}, "Stokes Q"),
        ({"STOKES": "QU"}, "Stokes QU"),
        ({"BTYPE": "weight"}, "a weight"),
        ({"TEMPTYPE": "RJ"}, "not thermodynamic"),
        ({"APODISED": "T"}, "APODISED"),
    ],
)
def test_image_inherits_labels_from_primary_header(tmp_path, primary, message):
    with pytest.raises(ValueError, match=message):
        read_map(write_images(tmp_path / "map.fits", (Q, {"EXTNAME": "MAP"}), primary=primary))


@pytest.mark.parametrize("is_pattern", [False, True])
@pytest.mark.parametrize(
    "cards",
    [
        *(
            {"BUNIT": unit}
            for unit in ("uK arcmin", "uK-arcmin", "uK2 arcmin2", "Jy/beam", "uK s^0.5", "mK", "1/s")
        ),
        *({"BUNIT": "", "EXTNAME": name} for name in ("DEPTH", "NOISE_SIGMA", "INV_RMS", "T_VAR")),
    ],
)
def test_noise_level_is_rejected_as_inverse_variance(tmp_path, cards, is_pattern):
    path = write_images(tmp_path / "depth.fits", (T**2, cards))
    with pytest.raises(ValueError, match=r"depth\.fits.*give the inverse variance"):
        read_map(T, None, "uK", 2).read_inverse_variance(path, is_pattern)


@pytest.mark.parametrize(
    "cards", [{"EXTNAME": "HITS"}, {"BTYPE": "exposure"}, {"BUNIT": "hits/pixel"}, {"BUNIT": "s"}]
)
def test_hit_counts_are_only_a_pattern(tmp_path, cards):
    sky = read_map(T, None, "uK", 2)
    path = write_images(tmp_path / "hits.fits", (T**2, {"BUNIT": ""} | cards))
    np.testing.assert_allclose(sky.read_inverse_variance(path, is_pattern=True), T**2)
    with pytest.raises(ValueError, match="only the relative depth"):
        sky.read_inverse_variance(path)


@pytest.mark.parametrize(
    ("read_image", "factor", "cards"),
    [
        (read_noise, 1, {"EXTNAME": "NL_TT", "BUNIT": "uK2 sr"}),
        (read_noise, np.degrees(1) ** 2, {"BUNIT": "uK2 deg2"}),
        (read_noise, 1e-12, {"BUNIT": "K2 sr"}),
        (read_noise, 10800 / np.pi / 0.8**0.5, {"BUNIT": "uK-arcmin", "EXTNAME": "DEPTH"}),
        (read_noise, 1, {"BUNIT": "uK"}),
        (read_transfer_image, 1, {"EXTNAME": "TRANSFER"}),
        (read_transfer_image, 1, {"BUNIT": "uK"}),
        (read_transfer_image, 0.8, {"EXTNAME": "TF_SQUARED"}),
        (read_transfer_image, 0.8, {"BTYPE": "power"}),
        (read_transfer_image, 100, {"BUNIT": "%"}),
    ],
)
def test_fourier_image_is_converted_by_its_header(tmp_path, read_image, factor, cards):
    values = np.full(T.shape, 0.8 * factor)
    images = [(2 * values, {"EXTNAME": "EE"}), (values, {"BUNIT": ""} | cards)]
    np.testing.assert_allclose(
        read_image(write_images(tmp_path / "modes.fits", *images)), np.full(T.shape, 0.8)
    )


@pytest.mark.parametrize(
    ("read_image", "cards", "message"),
    [
        (read_noise, {"EXTNAME": "EE"}, "Stokes EE"),
        (read_noise, {"EXTNAME": "noiseEE"}, "noiseee"),
        (read_noise, {"EXTNAME": "DL"}, "give C_l"),
        (read_noise, {"EXTNAME": "RMS"}, "an rms"),
        (read_noise, {"BTYPE": "weight"}, "a weight"),
        (read_noise, {"BUNIT": "Jy2/sr"}, "Jy2/sr"),
        (read_noise, {"BUNIT": "K"}, "in K: give C_l"),
        (read_noise, {"DECONV": True}, "give it as a deconvolved"),
        (read_transfer_image, {"POLTYPE": "Q"}, "Stokes Q"),
        (read_transfer_image, {"EXTNAME": "WINDOW"}, "ambiguous"),
        (read_transfer_image, {"COMMENT": "The transfer function squared"}, "'squared'"),
        (read_transfer_image, {"BUNIT": "uK2 sr"}, "dimensionless"),
    ],
)
def test_other_quantity_is_rejected_as_fourier_image(tmp_path, read_image, cards, message):
    with pytest.raises(ValueError, match=rf"modes\.fits.*{message}"):
        read_image(write_images(tmp_path / "modes.fits", (T**2, {"BUNIT": ""} | cards)))


def test_requested_plane_labelled_q_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"plane 1 .* is Stokes Q"):
        read_map(write_images(tmp_path / "map.fits", ([T, Q, U], build_stokes_cards(1))), plane=1)


@pytest.mark.parametrize("cards", [{"EXTNAME": "VARIANCE"}, {"ISWEIGHT": True, "WTYPE": "QQ"}])
def test_other_weights_are_rejected_as_an_inverse_variance(tmp_path, cards):
    sky = read_map(write_images(tmp_path / "map.fits", (T, {})))
    with pytest.raises(ValueError, match=r"weights\.fits holds"):
        sky.read_inverse_variance(write_images(tmp_path / "weights.fits", (T**2, cards | {"BUNIT": ""})))


@pytest.mark.parametrize("names", ["T", "TQU"])
def test_weighted_map_is_solved_for_temperature(tmp_path, names):
    angles = np.random.default_rng(1).uniform(0, 2 * np.pi, (9, *T.shape))
    pointing = np.array([np.ones(angles.shape), np.cos(angles), np.sin(angles)])[: len(names)]
    weights = np.einsum("ihyx,jhyx->ijyx", pointing, pointing) * np.arange(30)
    weighted = np.einsum("ijyx,jyx->iyx", weights, np.array([T, Q, U])[: len(names)] / 1000)
    common = {"BUNIT": "", "UNITS": "Tcmb"}
    images = [(weighted[i], common | {"POLTYPE": name, "WEIGHTED": True}) for i, name in enumerate(names)]
    for i, j in zip(*np.triu_indices(len(names)), strict=True):
        name = names[i] + names[j]
        images.append((weights[i, j], common | {"ISWEIGHT": True, "WTYPE": name, "EXTNAME": name}))
    sky = read_map(path := write_images(tmp_path / "map.fits", *images))
    assert np.isnan(sky.pixels[:, 0]).all()
    np.testing.assert_allclose(sky.pixels[:, 1:], T[:, 1:])
    np.testing.assert_allclose(sky.read_inverse_variance(f"{path}[TT]"), weights[0, 0] / 1e6)


@pytest.mark.parametrize("angle", [0, 0.4])
def test_averaging_preserves_wcs_with_both_cd_and_pc(tmp_path, angle):
    cosine, sine = np.array([np.cos(angle), np.sin(angle)]) / 120
    header = fits.Header({key: CARDS[key] for key in ("CTYPE1", "CTYPE2", "BUNIT")})
    header.update(CD1_1=-cosine, CD1_2=sine, CD2_1=sine, CD2_2=cosine, CRVAL1=30, CRVAL2=-40)
    cutout = Cutout2D(np.ones((60, 60)), (30, 30), 40, wcs=WCS(header))
    header.update(cutout.wcs.to_header())
    fits.writeto(tmp_path / "map.fits", cutout.data, header)
    sky = read_map(tmp_path / "map.fits", coarsest_arcmin=2.25)
    np.testing.assert_allclose(
        WCS(sky.wcs.to_header()).pixel_to_world_values(9, 5), cutout.wcs.pixel_to_world_values(37.5, 21.5)
    )


@pytest.mark.parametrize("prefix", ["S", "E"])
def test_frame_unknown_to_astropy_is_read_but_not_converted(tmp_path, prefix):
    cards = {"CTYPE1": f"{prefix}LON-TAN", "CTYPE2": f"{prefix}LAT-TAN"}
    path = write_images(tmp_path / "map.fits", (T, cards))
    sky = read_map(path, write_images(tmp_path / "mask.fits", ((T > 0).astype(float), cards)))
    assert np.array_equal(sky.mask, T > 0) and np.allclose(sky.grid.pixel_arcmin, 2, rtol=1e-3)
    with pytest.raises(ValueError, match=rf"mask\.fits.*'{prefix}LON'"):
        read_map(path, write_images(tmp_path / "mask.fits", ((T > 0).astype(float), {})))


@pytest.mark.parametrize("keyword", [b"BITPIX", b"NAXIS1", b"NAXIS2"])
def test_error_for_corrupt_header_names_file(tmp_path, keyword):
    path = write_images(tmp_path / "map.fits", (T, {}))
    path.write_bytes(path.read_bytes().replace(keyword, b"XXXXXX"))
    with pytest.raises(ValueError, match=r"map\.fits has an invalid FITS header"):
        read_map(path)
