"""Conversion between the fields of a MUSE `Result` and its tree of labelled arrays."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from skymuse.inference._muse.chi_squared import compute_error_scales
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._problem.parameters import Block, get_element_names
from skymuse.inference._storage.arviz_groups import (
    build_group,
    build_posterior_group,
    build_tree,
    get_axis_names,
)
from skymuse.inference._storage.formats import Format

if TYPE_CHECKING:
    import xarray

FORMAT = Format("MUSE", 2)
_MIN_DRAW_COUNT = 4000

_RESULT_DIMENSIONS = {
    "values": ("parameter",),
    "covariance": ("parameter", "other_parameter"),
    "mc_covariance": ("parameter", "other_parameter"),
    "std_noise": ("parameter",),
}
_RECORD_DIMENSIONS = {
    "expansion_point": ("coordinate",),
    "data_score": ("score",),
    "simulated_scores": ("simulation", "score"),
    "J": ("score", "other_score"),
    "H": ("score", "coordinate"),
}


def to_tree(
    blocks: Mapping[str, Block],
    record: ScoreRecord,
    latents: Mapping[str, np.ndarray],
    **estimates: np.ndarray,
) -> "xarray.DataTree":
    """Return the tree of a `Result`, from its fields."""
    names = get_element_names(blocks)
    muse_group = build_group(
        {name: (dimensions, estimates[name]) for name, dimensions in _RESULT_DIMENSIONS.items()}
        | {name: (dimensions, getattr(record, name)) for name, dimensions in _RECORD_DIMENSIONS.items()},
        {
            "parameter": names,
            "other_parameter": names,
            "coordinate": list(record.names),
            "score": list(record.score_names),
            "other_score": list(record.score_names),
        },
        blocks=json.dumps(dict(blocks)),
        shrinkage=record.shrinkage,
        solver=record.solver,
        solver_settings=json.dumps(dict(record.solver_settings)),
    )
    latent_variables = {name: (get_axis_names(name, value.ndim), value) for name, value in latents.items()}
    draws = _draw_gaussian_chain(estimates["values"], estimates["covariance"])
    groups = {
        "posterior": build_posterior_group(blocks, draws[None], "Gaussian approximation"),
        "muse": muse_group,
        "latents": build_group(latent_variables),
    }
    return build_tree(groups, FORMAT)


def read_result_fields(tree: "xarray.DataTree") -> dict[str, Any]:
    """Return the fields of the `Result` in `tree`, by name."""
    group = tree["muse"].to_dataset()
    stored_blocks = json.loads(group.attrs["blocks"])
    return {
        "blocks": {site: _read_block(site, *block) for site, block in stored_blocks.items()},
        "record": _read_record(tree),
        "latents": {str(name): array.values for name, array in tree["latents"].data_vars.items()},
        **{name: group[name].values for name in _RESULT_DIMENSIONS},
    }


def _read_record(tree: "xarray.DataTree") -> ScoreRecord:
    """Return the scores and matrices in `tree`."""
    group = tree["muse"].to_dataset()
    return ScoreRecord(
        names=tuple(group["coordinate"].values.tolist()),
        score_names=tuple(group["score"].values.tolist()),
        shrinkage=float(group.attrs["shrinkage"]),
        solver=group.attrs["solver"],
        solver_settings=json.loads(group.attrs.get("solver_settings", "{}")),
        **{name: group[name].values for name in _RECORD_DIMENSIONS},
    )


def _read_block(site: str, shape: list[int], labels: list[str], metadata: dict | None = None) -> Block:
    """Return a stored block. Format 1 has no metadata, and stores a bandpower's bin only in its label."""
    if metadata is None:
        metadata = {}
        matches = [match for label in labels if (match := re.fullmatch(r"(\d+)-(\d+)", label))]
        if site.startswith("A_") and len(matches) == len(labels):
            metadata = {
                "spectrum": [site.removeprefix("A_")] * len(labels),
                "ell_min": [float(match[1]) for match in matches],
                "ell_max": [float(match[2]) for match in matches],
            }
    return Block(tuple(shape), tuple(labels), metadata)


def _draw_gaussian_chain(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return draws of shape (draw, element) whose sample moments equal the arguments exactly."""
    draw_count = max(_MIN_DRAW_COUNT, 2 * mean.size)
    noise = np.random.default_rng(0).normal(size=(draw_count, mean.size))
    whitened_noise = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(draw_count - 1)
    scales = compute_error_scales(covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    std = np.sqrt(np.diag(covariance))
    return mean + (whitened_noise * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T * std
