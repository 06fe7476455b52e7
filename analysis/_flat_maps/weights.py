"""The planes, quantity and unit of an image that is given as an inverse variance or a mask."""

import re
from os import PathLike
from pathlib import Path

import numpy as np

from skymuse.analysis._io.images import Image, ImageSource
from skymuse.analysis._io.labels import STOKES_I, MapQuantity
from skymuse.analysis._io.paths import STOKES_PLACEHOLDER, substitute_stokes
from skymuse.analysis._io.units import strip_unit
from skymuse.model._core.units import get_inverse_variance_factor
from skymuse.model._defaults import POLARISED_NOISE_RATIO

# The limit on the 90th over the 10th percentile of the ratio of the weights of T and of Q and U.
_MAX_RATIO_SPREAD = 1.3
POLARISED_LABELS = ("Q", "U", "QQ", "UU", "P")
_RELATIVE_QUANTITIES = (MapQuantity.HITS, MapQuantity.COUNTS, MapQuantity.MASK)
# The words in the unit of a quantity that is proportional to the inverse variance.
_RELATIVE_UNIT_WORD = re.compile(
    r"n?hits?|counts?|cts?|n|n?obs\w*|samples?|visits?|weights?|s|sec(ond)?s?|min(ute)?s?|h|hrs?|hours?|days?"
    r"|det(ector)?s?|per|pix(el)?s?|relative|normali[sz]ed|arb(itrary)?|a|u|units?"
)


def select_weight_planes(
    source: ImageSource, stokes: str, role: str, is_mask: bool = False
) -> dict[str, list[tuple[Image, int]]]:
    """Return the images and planes of a mask or of weights, for "T" and for "QU", where `source` has them.

    Only those that a map of `stokes` needs are returned. One unlabelled image is the temperature's.
    """
    if isinstance(source, str | PathLike) and STOKES_PLACEHOLDER in str(source):
        images = {letter: Image.from_source(substitute_stokes(Path(source), letter)) for letter in stokes}
        if cubes := [image for image in images.values() if image.plane_shape]:
            raise ValueError(f"the {role} {cubes[0].name} has shape {cubes[0].shape}, and is not one image")
        return {key: [(images[letter], 0) for letter in key] for key in ("T", "QU") if key in stokes}
    image = Image.from_source(source, role)
    shape = image.plane_shape
    # A mask of polarisation also serves for temperature.
    if not shape and (is_mask or not image.stokes):
        return {"T": [(image, 0)]}
    if stokes == "T":
        return {"T": [(image, image.select_auxiliary_plane(role))]}
    is_matrix = len(shape) == 2 and shape[0] == shape[1]
    if not image.stokes and (shape[0] not in (len(stokes), 3) or (len(shape) > 1 and not is_matrix)):
        raise ValueError(
            f"the {role} {image.name} has shape {image.shape}: give one image, or one for each of {stokes}"
        )
    planes = list(range(0, int(np.prod(shape)), shape[0] + 1 if is_matrix else 1))
    labels = [image.stokes[plane] for plane in planes] if image.stokes else list("IQU"[-len(planes) :])
    groups = {
        key: [(image, plane) for plane, label in zip(planes, labels, strict=True) if label in accepted]
        for key, accepted in (("T", (STOKES_I,)), ("QU", POLARISED_LABELS))
    }
    if (
        len(groups["T"]) > 1
        or len(groups["QU"]) > 2
        or not (groups["T"] or (groups["QU"] and stokes == "QU"))
    ):
        raise ValueError(
            f"the {role} {image.name} has planes of {', '.join(labels)}: give one for each of {stokes}"
        )
    if stokes == "QU" and groups["QU"]:
        del groups["T"]
    return {key: group for key, group in groups.items() if group}


def merge_inverse_variances(weights: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Return the temperature's inverse variance with the polarisation's pattern, from those of "T" and "QU".

    Raises
    ------
    ValueError
        If the two have different patterns, since a model has only one. `name` is their file.
    """
    if "QU" not in weights:
        return weights["T"]
    if "T" not in weights:
        return POLARISED_NOISE_RATIO * weights["QU"]
    is_observed = (weights["T"] > 0) & (weights["QU"] > 0)
    if not is_observed.any():
        raise ValueError(f"the inverse variance {name} has no pixel that is positive in all of T, Q and U")
    ratios = weights["T"][is_observed] / weights["QU"][is_observed]
    low, median, high = np.percentile(ratios, [10, 50, 90])
    if high > _MAX_RATIO_SPREAD * low:
        raise ValueError(
            f"the variance of Q and U in {name} is {low:.2g} to {high:.2g} times that of T, but a fit has "
            "one pattern of depth: fit --stokes T and --stokes QU separately, or give noise realisations"
        )
    return np.where(is_observed, median * weights["QU"], 0)


def compute_weight_factor(image: Image, map_unit: str, is_pattern: bool) -> float:
    """Return the factor that converts an image of inverse variances to uK^-2.

    Parameters
    ----------
    image
        The weights. Without a unit of their own, they are in the inverse square of `map_unit`.
    is_pattern
        Whether only relative values are used. If so, hit counts and exposure times give a factor of 1.

    Raises
    ------
    ValueError
        If the header names another quantity, such as a variance or a depth in uK-arcmin.
    """
    advice = "give the inverse variance of each pixel, as in 1/uK^2"
    if image.quantity not in (None, MapQuantity.WEIGHT, *_RELATIVE_QUANTITIES):
        raise ValueError(f"{image.name} holds {image.quantity}, by its header: {advice}")
    if image.weighting.startswith("APOD"):
        raise ValueError(f"{image.name} has {image.weighting} set: {advice}, without the taper")
    if image.unit and (factor := get_inverse_variance_factor(image.unit)):
        return factor
    words = re.findall("[a-z]+", strip_unit(image.unit).lower())
    is_inverse = re.search(r"^1? ?/|-[12]", image.unit) is not None and "pix" not in image.unit.lower()
    if words and (is_inverse or not all(map(_RELATIVE_UNIT_WORD.fullmatch, words))):
        raise ValueError(
            f"{image.name} is in {image.unit}, by its header: {advice}. From a depth in uK-arcmin, that is "
            "the pixel's area in arcmin^2 over the depth squared"
        )
    if not image.unit and image.quantity not in _RELATIVE_QUANTITIES:
        factor = get_inverse_variance_factor(f"1/{map_unit}^2")
        assert factor is not None
        return factor
    if not is_pattern:
        raise ValueError(
            f"{image.name} holds {image.quantity or f'values in {image.unit}'}, by its header, so it gives "
            f"only the relative depth: add --noise-uk-arcmin or --splits, or {advice}"
        )
    return 1.0
