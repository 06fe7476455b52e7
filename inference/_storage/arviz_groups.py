"""Trees of labelled arrays in ArviZ's layout. xarray is slow to import, so it is imported on first use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from skymuse.inference._problem.parameters import Block, split_vector
from skymuse.inference._storage.formats import Format

if TYPE_CHECKING:
    import xarray


def get_axis_names(name: str, axis_count: int) -> list[str]:
    """Return ArviZ's default dimension names for the variable `name`."""
    return [f"{name}_dim_{axis}" for axis in range(axis_count)]


def build_group(
    variables: Mapping[str, Any], coordinates: Mapping[str, Any] | None = None, **attributes: Any
) -> "xarray.Dataset":
    """Return a group of `variables`, each a tuple of dimension names and an array."""
    import xarray

    return xarray.Dataset(variables, coordinates, attributes)


def build_draw_group(
    draws: Mapping[str, np.ndarray], axes: Mapping[str, Mapping[str, Any]] | None = None, **attributes: Any
) -> "xarray.Dataset":
    """Return a group of arrays of shape (chain, draw, ...), without copying them.

    `axes` gives the labels of each further axis, by variable name and then by dimension name.
    """
    chain_count, draw_count = next(iter(draws.values())).shape[:2]
    coordinates: dict[str, Any] = {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    variables = {}
    for name, values in draws.items():
        variable_axes = axes[name] if axes else {}
        variables[name] = (("chain", "draw", *variable_axes), values)
        coordinates |= variable_axes
    return build_group(variables, coordinates, **attributes)


def build_posterior_group(blocks: Mapping[str, Block], draws: np.ndarray, method: str) -> "xarray.Dataset":
    """Return the group "posterior" for `draws` of shape (chain, draw, element), with a variable per block."""
    axes = {}
    for name, block in blocks.items():
        labels: Sequence[Any] = (
            [list(block.labels)] if len(block.shape) == 1 else [np.arange(size) for size in block.shape]
        )
        axes[name] = dict(zip(get_axis_names(name, len(block.shape)), labels, strict=True))
    return build_draw_group(split_vector(blocks, draws), axes, inference_library="skymuse", method=method)


def build_tree(
    groups: Mapping[str, "xarray.Dataset"], file_format: Format | None = None
) -> "xarray.DataTree":
    """Return a tree of `groups`, whose root attributes identify `file_format` if that is given."""
    import xarray

    attributes = {} if file_format is None else file_format.attributes
    return xarray.DataTree.from_dict({"/": build_group({}, **attributes), **groups})
