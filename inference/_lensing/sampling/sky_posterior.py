"""The posterior of a stationary Gaussian sky, given a masked and filtered map of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import eigh, qr

from skymuse.inference._problem.sites import ModelError
from skymuse.model import Field
from skymuse.model._observation.observation import Observation

# A square root of the posterior covariance, applied to coefficients.
_CovarianceRoot = Callable[[Array], Array]

# The limit on the size of a dense eigendecomposition.
_MAX_MASKED_MODES = 8000
# Eigenvectors whose precision the mask changes by less than this, in the log, are not corrected.
_NEGLIGIBLE_LOG_PRECISION = 0.3


class SkyPosterior:
    """The posterior of a field that is observed through A, with noise N.

    In coefficients whitened by the prior C, its precision is 1 + G' G, where G = N^-1/2 A C^1/2.

    Parameters
    ----------
    observation
        It gives A and N.
    field, variance
        The field's coefficients, and the prior variance of each of the box's modes.
    data
        The map, in uK.
    letter
        "T" for a field that is measured by the temperature, or "E" for one that is measured by Q and U.

    Attributes
    ----------
    mean : numpy.ndarray, shape box.ell.shape
        The modes of the posterior mean.

    Raises
    ------
    ModelError
        If the mask needs a dense matrix over more than 8000 modes.
    """

    def __init__(
        self, observation: Observation, field: Field, variance: np.ndarray, data: Array, letter: str = "T"
    ) -> None:
        self._observation, self._basis = observation, observation.basis
        self._field, self._letter = field, letter
        # A mask converts some E to B.
        self._data_letters = "T" if letter == "T" else "EB"
        self._prior_rms = np.sqrt(variance) * (field.reference_rms > 0)
        self._response = observation.build_response(observation.history)
        self._inverse_noise_rms = np.where(observation.band > 0, observation.noise, np.inf) ** -0.5
        is_in_band = np.arange(np.ceil(observation.lmax) + 1) >= np.floor(observation.lmin)
        self._band = Field(observation.box, is_in_band)
        whitened_data = jax.jit(lambda: self._whiten_data(observation.compute_data_vector(data)))()
        # A masked pixel changes the precision in two directions: that pixel, and its projection on the band.
        rank = len(self._data_letters) * (2 * int(np.sum(observation.noise_weights[0] < 1)) + 2)
        if rank < whitened_data.size / 3 and not observation.is_masked_before_filtering:
            mean, self._apply_covariance_root = self._solve_low_rank(whitened_data, rank)
        else:
            mean, self._apply_covariance_root = self._solve_dense(whitened_data)
        self.mean = self._prior_rms * np.asarray(jax.jit(field.to_white_modes)(mean))

    def compute_fluctuation(self, coefficients: Array) -> Array:
        """Return the modes of a posterior draw less `mean`, from unit normal `coefficients`."""
        return self._prior_rms * self._field.to_white_modes(self._apply_covariance_root(coefficients))

    def _solve_low_rank(self, whitened_data: Array, rank: int) -> tuple[np.ndarray, _CovarianceRoot]:
        """Return the mean and the root, for a precision that is diagonal apart from a term of `rank`."""
        inverse_noise_rms = self._basis.select_field(self._inverse_noise_rms, self._letter)
        gain = self._prior_rms * self._observation.transfer * inverse_noise_rms
        unmasked_std = np.asarray(jax.jit(self._field.from_white_modes)((1 + gain**2) ** -0.5 + 0j))

        def apply_correction(vector: Array) -> Array:
            """Apply the precision less 1, in units of the unmasked posterior."""
            scaled = vector * unmasked_std
            return unmasked_std * (scaled + self._apply_adjoint(self._apply_forward(scaled))) - vector

        correct_rows = jax.jit(lambda rows: jax.lax.map(apply_correction, rows))
        probes = np.random.default_rng(0).normal(size=(rank, unmasked_std.size))
        basis = qr(correct_rows(probes).T, mode="economic")[0]
        eigenvalues, eigenvectors = eigh(correct_rows(basis.T) @ basis)
        precisions = 1 + eigenvalues
        eigenvectors = basis @ eigenvectors
        source = unmasked_std * np.asarray(jax.jit(self._apply_adjoint)(whitened_data))
        mean = unmasked_std * (source + eigenvectors @ ((1 / precisions - 1) * (source @ eigenvectors)))
        is_corrected = np.abs(np.log(precisions)) > _NEGLIGIBLE_LOG_PRECISION
        rows = jnp.asarray(eigenvectors.T[is_corrected])
        stretch = precisions[is_corrected] ** -0.5 - 1
        return mean, lambda white: unmasked_std * (white + (stretch * (rows @ white)) @ rows)

    def _solve_dense(self, whitened_data: Array) -> tuple[np.ndarray, _CovarianceRoot]:
        """Return the mean and the root for any mask. The root is 1 - G' K G, with K dense over the band."""
        size = whitened_data.size
        if size > _MAX_MASKED_MODES:
            raise ModelError(
                f"the padded map has {size} modes in its band, and the sampler takes {_MAX_MASKED_MODES} "
                "with edges or wide masks: cut a smaller patch, or lower lmax"
            )
        gram = jax.lax.map(
            lambda index: self._apply_forward(self._apply_adjoint(jax.nn.one_hot(index, size))),
            np.arange(size),
        )
        eigenvalues, eigenvectors = eigh(gram, driver="evd")
        precisions = 1 + np.maximum(eigenvalues, 0)
        kernel = jnp.asarray(eigenvectors / (precisions + np.sqrt(precisions)) @ eigenvectors.T)
        solution = eigenvectors / precisions @ (np.asarray(whitened_data) @ eigenvectors)
        mean = jax.jit(self._apply_adjoint)(solution)
        return mean, lambda white: white - self._apply_adjoint(kernel @ self._apply_forward(white))

    def _apply_forward(self, coefficients: Array) -> Array:
        """Apply G, from the field's whitened coefficients to those of the data in the band."""
        modes = self._field.to_white_modes(coefficients) * self._prior_rms
        return self._whiten_data(self._response.apply(self._basis.embed_field(modes, self._letter)))

    def _apply_adjoint(self, coefficients: Array) -> Array:
        """Apply G'."""
        basis, letters = self._basis, self._data_letters
        parts = dict(
            zip(letters, map(self._band.to_white_modes, jnp.split(coefficients, len(letters))), strict=True)
        )
        data = basis.stack_fields(lambda letter: parts.get(letter, 0)) * self._inverse_noise_rms
        modes = basis.to_fields(self._response.apply_adjoint(basis.to_stokes(data)))
        return self._field.from_white_modes(basis.select_field(modes, self._letter) * self._prior_rms)

    def _whiten_data(self, modes: Array) -> Array:
        """Return the coefficients in the band of a data vector, in units of its noise."""
        basis = self._basis
        whitened = basis.to_fields(modes) * self._inverse_noise_rms
        return jnp.concatenate(
            [
                self._band.from_white_modes(basis.select_field(whitened, letter))
                for letter in self._data_letters
            ]
        )
