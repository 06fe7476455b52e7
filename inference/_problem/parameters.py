"""The mapping between named parameters and one flat vector."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.transforms import IdentityTransform

from skymuse.inference._problem.sites import ModelError, Site


class Block(NamedTuple):
    """The layout of one parameter site.

    Attributes
    ----------
    shape
        The shape of the site's value.
    labels
        A label for each element.
    metadata
        Lists with a JSON value for each element, by key, as in the site's "metadata" hint.
    """

    shape: tuple[int, ...]
    labels: tuple[str, ...]
    metadata: Mapping[str, Sequence[Any]]

    @classmethod
    def from_shape(
        cls,
        shape: tuple[int, ...],
        labels: Sequence[str] | None = None,
        metadata: Mapping[str, Sequence[Any]] | None = None,
    ) -> "Block":
        """Return a block. If `labels` does not match `shape`, use indices as labels, and omit `metadata`."""
        if labels is None or shape != (len(labels),):
            labels = [", ".join(map(str, index)) for index in np.ndindex(shape)]
            metadata = None
        return cls(tuple(shape), tuple(labels), dict(metadata or {}))

    def select_elements(self, is_kept: np.ndarray) -> "Block":
        """Return a one-dimensional block of the elements where the flat array `is_kept` is true."""
        labels = tuple(compress(self.labels, is_kept))
        metadata = {key: list(compress(values, is_kept)) for key, values in self.metadata.items()}
        return Block((len(labels),), labels, metadata)


def get_element_names(blocks: Mapping[str, Block]) -> list[str]:
    """Return names such as `theta` and `A_TT[200-400]`, in the order of the flat vector."""
    return [
        f"{name}[{label}]" if block.shape else name
        for name, block in blocks.items()
        for label in block.labels
    ]


def split_vector[Vector: (Array, np.ndarray)](blocks: Mapping[str, Block], flat: Vector) -> dict[str, Vector]:
    """Split the last axis of `flat` into an array for each site, with the shape of its block."""
    parts = {}
    start = 0
    for name, block in blocks.items():
        stop = start + len(block.labels)
        parts[name] = flat[..., start:stop].reshape(flat.shape[:-1] + block.shape)
        start = stop
    return parts


class ParameterSpace:
    """The coordinates `theta` in which the parameters are fitted.

    They are the values themselves if the support is a box, and otherwise unconstrained, as for a simplex.

    Attributes
    ----------
    blocks, coordinate_blocks
        The layout of each site's value, and that of its coordinates.
    names
        The name of each coordinate. The remaining attributes also have an element for each coordinate.
    lower, upper
        The bounds of the support.
    prior_width
        Half the width of the prior's central 68% interval.
    max_step
        The maximum finite-difference step.
    difference_step
        The finite-difference step that the model asks for, or NaN.
    is_held
        Whether the expansion point stays at the starting value.
    is_linear
        Whether the model declares the mean score to be linear in the coordinate.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = {site.name: site for site in sites}
        self.blocks = {
            site.name: Block.from_shape(
                site.value.shape, site.infer.get("labels"), site.infer.get("metadata")
            )
            for site in sites
        }
        self.coordinate_blocks = {
            site.name: Block.from_shape(
                site.transform.inverse_shape(site.value.shape), site.infer.get("labels")
            )
            for site in sites
        }
        self.names = get_element_names(self.coordinate_blocks)
        self.lower = self._join_parts({site.name: site.lower for site in sites})
        self.upper = self._join_parts({site.name: site.upper for site in sites})
        self.prior_width = self._join_parts({site.name: site.prior_width for site in sites})
        self.max_step = self._join_parts({site.name: site.infer.get("step", np.inf) for site in sites})
        self.difference_step = self._join_parts(
            {site.name: site.infer.get("difference_step", np.nan) for site in sites}
        )
        self.is_held = self.get_site_mask([site.name for site in sites if site.infer.get("held")])
        self.is_linear = self.get_site_mask([site.name for site in sites if site.infer.get("linear")])

    def to_vector(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """Return the coordinates of `values`. An omitted parameter takes its prior median."""
        if unknown_names := sorted(values.keys() - self._sites.keys()):
            raise ModelError(f"'{unknown_names[0]}' is not among the parameters {list(self._sites)}")
        coordinates = {}
        for name, site in self._sites.items():
            value = np.asarray(values.get(name, site.value), float)
            if value.shape not in ((), site.value.shape):
                raise ModelError(f"'{name}' has shape {site.value.shape}, but was given {value.shape}")
            coordinates[name] = site.transform.inv(np.broadcast_to(value, site.value.shape))
        theta = self._join_parts(coordinates)
        is_inside = self.compute_bound_distance(theta) > 0
        if not is_inside.all():
            index = np.argmin(is_inside)
            raise ModelError(f"'{self.names[index]}' must start inside its support, not at {theta[index]:g}")
        return theta

    def to_values(self, theta: ArrayLike) -> dict[str, Array]:
        """Return the value of each site at the coordinates `theta`."""
        parts = split_vector(self.coordinate_blocks, jnp.asarray(theta))
        return {name: self._sites[name].transform(part) for name, part in parts.items()}

    def linearise_values(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values at `theta` as one vector, and its Jacobian, of shape (values, coordinates)."""
        if all(isinstance(site.transform, IdentityTransform) for site in self._sites.values()):
            return theta, np.eye(theta.size)

        def flatten_values(point: Array) -> Array:
            return jnp.concatenate([value.ravel() for value in self.to_values(point).values()])

        point = jnp.asarray(theta, float)
        return np.asarray(flatten_values(point), float), np.asarray(jax.jacfwd(flatten_values)(point), float)

    def compute_bound_distance(self, theta: np.ndarray) -> np.ndarray:
        """Return each coordinate's distance to its nearer bound, which is negative outside the support."""
        return np.minimum(theta - self.lower, self.upper - theta)

    def get_site_mask(self, site_names: Sequence[str]) -> np.ndarray:
        """Return a Boolean vector that selects the coordinates of the named sites."""
        return self._join_parts({name: name in site_names for name in self._sites}) > 0

    def _join_parts(self, parts: Mapping[str, ArrayLike]) -> np.ndarray:
        """Broadcast each site's part to the shape of its coordinates, and concatenate the parts."""
        blocks = self.coordinate_blocks.items()
        return np.concatenate(
            [np.broadcast_to(parts[name], block.shape).ravel() for name, block in blocks], dtype=float
        )
