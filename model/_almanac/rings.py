"""Evaluate a Fourier series in colatitude and longitude at the HEALPix pixels, in float64.

Each northern ring and its mirror image share a length and a first longitude, so they are the real and
imaginary parts of one complex transform. Every function is linear in its first argument.
"""

import jax.numpy as jnp
from jax import Array, lax
from scipy.fft import next_fast_len


def evaluate_series(series: Array, side: int, nside: int) -> Array:
    """Return RING maps of shape (map, 12 nside^2) from `series`.

    Its axes are (parity of k, m, map, real or imaginary part, k // 2), with m and k both even in number.
    An entry multiplies exp(i m phi), and cos(k theta) for even m or sin(k theta) for odd m. Orders from
    `side` are ignored, and -m has the complex conjugate of m.
    """
    north, south = _evaluate_colatitudes(series, nside)
    north, south = (lax.complex(part[:, 0, :, :side], part[:, 1, :, :side]) for part in (north, south))
    negative = (north.conj() + 1j * south.conj())[..., :0:-1]
    spectra = jnp.concatenate([negative, north + 1j * south], axis=-1)
    belt = _transform_belt(spectra[:, nside - 1 :], nside)
    parts = [belt.real.reshape(len(belt), -1), belt.imag[:, -2::-1].reshape(len(belt), -1)]
    if nside > 1:
        north_cap, south_cap = _select_cap_pixels(_transform_caps(spectra[:, : nside - 1], nside), nside)
        parts = [north_cap, *parts, south_cap]
    return jnp.concatenate(parts, axis=1)


def _evaluate_colatitudes(series: Array, nside: int) -> tuple[Array, Array]:
    """Evaluate `series` from each pole to the equator, with axes (map, real or imaginary part, ring, m)."""
    _, size, map_count, _, half_size = series.shape
    ring = jnp.arange(1.0, 2 * nside + 1)
    theta = jnp.where(
        ring < nside,
        2 * jnp.arcsin(ring / (6**0.5 * nside)),
        jnp.arccos((4 * nside - 2 * ring) / (3 * nside)),
    )
    wavenumber = jnp.arange(2)[:, None] + 2 * jnp.arange(half_size)[None, :]
    angle = wavenumber[:, :, None] * theta[None, None, :]
    basis = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    by_parity = series.reshape(2, size // 2, 2, map_count, 2, half_size)
    even, odd = jnp.einsum("qjrczk,rqkn->qcznjr", by_parity, basis).reshape(2, map_count, 2, -1, size)
    return even + odd, (even - odd) * (1 - 2 * (jnp.arange(size) % 2))[None, None, None, :]


def _compute_phase(numerator: Array, denominator: Array | int) -> Array:
    """Return exp(i pi numerator / denominator), with the integer `numerator` reduced modulo the period."""
    angle = jnp.pi * (numerator % (2 * denominator)) / denominator
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _transform_belt(spectra: Array, nside: int) -> Array:
    """Evaluate the rings of 4 nside pixels from m = -lmax to lmax, by aliasing and an FFT."""
    map_count, ring_count, order_count = spectra.shape
    length = 4 * nside
    lmax = order_count // 2
    is_shifted = jnp.arange(ring_count)[None, :, None] % 2 == 0
    spectra *= jnp.where(is_shifted, _compute_phase(jnp.arange(-lmax, lmax + 1)[None, None, :], length), 1)
    padded = jnp.pad(spectra, ((0, 0), (0, 0), (-lmax % length, -(lmax + 1) % length)))
    return jnp.fft.ifft(padded.reshape(map_count, ring_count, -1, length).sum(axis=2), norm="forward")


def _transform_caps(spectra: Array, nside: int) -> Array:
    """Evaluate the rings of 4 to 4 (nside - 1) pixels by one chirp-z transform. Shorter rings repeat."""
    lmax = spectra.shape[-1] // 2
    max_length = 4 * (nside - 1)
    size = next_fast_len(2 * lmax + max_length, real=True)
    length = 4 * jnp.arange(1, nside)[None, :, None]
    order = jnp.arange(-lmax, lmax + 1)[None, None, :]
    index = jnp.arange(size)[None, None, :]
    # 2 m j = m^2 + j^2 - (j - m)^2, and a ring's first pixel is at phi = pi / length.
    lag = jnp.where(index < max_length, index, index - size) + lmax
    kernel = jnp.fft.fft(_compute_phase(-(lag**2), length))
    convolved = jnp.fft.ifft(
        jnp.fft.fft(spectra * _compute_phase(order * (order + 1), length), size) * kernel
    )
    return convolved[..., :max_length] * _compute_phase(index[..., :max_length] ** 2, length)


def _select_cap_pixels(rings: Array, nside: int) -> tuple[Array, Array]:
    """Return the northern and southern caps in RING order."""
    pixel = jnp.arange(2 * nside * (nside - 1))
    ring = ((1 + jnp.sqrt(2.0 * pixel + 1.5)) / 2).astype(int)
    ring_start = (ring - 1) * rings.shape[-1]
    offset = pixel - 2 * ring * (ring - 1)

    def gather_pixels(values: Array, index: Array) -> Array:
        return values.reshape(len(values), -1).at[:, index].get(unique_indices=True, mode="promise_in_bounds")

    south_index = (ring_start + 4 * ring - 1 - offset)[::-1]
    return gather_pixels(rings.real, ring_start + offset), gather_pixels(rings.imag, south_index)
