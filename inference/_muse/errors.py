"""The exceptions that a MUSE fit raises."""

from skymuse.inference._problem.sites import ModelError


class NotConvergedError(RuntimeError):
    """The search or a MAP solve did not converge, or the posterior has no peak. The message has a remedy."""


class InformationMismatchError(ModelError):
    """The data's information about a parameter differs greatly from that of the model's simulations."""


class FixedEffectsError(ModelError, NotConvergedError):
    """The search failed on a model whose latents have a fixed prior, and cannot be fitted as parameters."""
