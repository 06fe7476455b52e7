"""MUSE with non-Gaussian foregrounds in its simulations, while the density stays Gaussian."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from skymuse.inference._problem.problem import Values
from skymuse.model import LensingModel, MapResponse
from skymuse.model._foregrounds import STRENGTH_SITES

PRIOR_WIDTH = 0.5


def non_gaussian_foregrounds(
    model: LensingModel, response: MapResponse, prior_width: float = PRIOR_WIDTH
) -> dict[str, Any]:
    """Build the arguments with which `MUSE` simulates non-Gaussian foregrounds and fits their strengths.

    Clusters are negative in an ILC map and sources positive, so the skewness and the kurtosis of the MAP
    foreground distinguish them.

    Parameters
    ----------
    model : LensingModel
        The model that is fitted, with a foreground.
    response : MapResponse
        The ILC's weights, frequencies and cuts.
    prior_width : float
        The standard deviation of the normal priors on the parameters ``log_clusters`` and ``log_sources``.

    Returns
    -------
    dict
        The keyword arguments `simulator` and `summaries` of `MUSE`.

    Raises
    ------
    ValueError
        If `model` has no foreground, `response` has no frequencies, or `prior_width` is not positive.
    """
    if model.fields.fg is None:
        raise ValueError("non_gaussian_foregrounds needs a model with foregrounds=True")
    if not 0 < prior_width < float("inf"):
        raise ValueError(f"prior_width must be positive and finite, got {prior_width}")
    summaries = (partial(_compute_foreground_cumulant, model, order) for order in (3, 4))
    return {
        "simulator": model.with_sky(response.build_non_gaussian_sky(prior_width)),
        "summaries": dict(zip(STRENGTH_SITES, summaries, strict=True)),
    }


def _compute_foreground_cumulant(model: LensingModel, order: int, latents: Values) -> Array:
    """Return the skewness (`order` 3) or excess kurtosis (4) of the foreground in the kept pixels."""
    assert model.fields.fg is not None
    keep = model.observation.keep
    pixels = keep * model.observation.crop_map(model.fields.fg.to_map(latents["g"]))
    pixel_count = float(keep.sum())
    moment = jnp.sum((pixels / jnp.sqrt(jnp.sum(pixels**2) / pixel_count)) ** order) / pixel_count
    return moment - 3 if order == 4 else moment
