"""A NumPyro program as a function of the parameters that a fit estimated."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from skymuse.inference._problem.parameters import Block, get_element_names, split_vector
from skymuse.model._core.sites import substitute_prior_means


class FittedSites[Output]:
    """The sites of `program` that are in `expansion_point`. The others stay at their prior means.

    If `expansion_point` is None, all sites are fitted, and their prior means are the point.

    Attributes
    ----------
    names, point
        The name and the value of each element of those sites.
    """

    def __init__(self, program: Callable[[], Output], expansion_point: Mapping[str, float] | None) -> None:
        self._program = program
        with handlers.block():
            sites = handlers.trace(substitute_prior_means(program)).get_trace()
        self._values = {name: site["value"] for name, site in sites.items() if site["type"] == "sample"}
        blocks = {
            name: Block.from_shape(np.shape(value), sites[name]["infer"].get("labels"))
            for name, value in self._values.items()
        }
        if expansion_point is None:
            means = np.concatenate([np.ravel(value) for value in self._values.values()])
            expansion_point = dict(zip(get_element_names(blocks), means, strict=True))
        self._blocks = {
            name: block
            for name, block in blocks.items()
            if get_element_names({name: block})[0] in expansion_point
        }
        self.names = get_element_names(self._blocks)
        self.point = np.array([expansion_point[name] for name in self.names])

    def evaluate_program(self, point: Array) -> tuple[Output, Array]:
        """Return the program's result and the log prior, at these values of the fitted elements."""
        values = self._values | split_vector(self._blocks, point)
        with handlers.trace() as trace, handlers.substitute(data=values):
            output = self._program()
        terms = (jnp.sum(trace[name]["fn"].log_prob(trace[name]["value"])) for name in self._blocks)
        return output, sum(terms, jnp.zeros(()))

    def compute_prior_precision(self, point: Array) -> Array:
        """Return minus the Hessian of the log prior."""
        return -jax.hessian(lambda point: self.evaluate_program(point)[1])(point)
