"""The pixels of a convergence map and of its tracers, on one flat grid or on one sphere."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skymuse.inference._likelihood.convergence_pairs import ConvergencePairs
from skymuse.inference._likelihood.cross_transforms import FlatTransform, SphereTransform, Transform
from skymuse.inference._likelihood.tracer import Tracer
from skymuse.model import FlatSky, HealpixSky
from skymuse.model._geometry.filters import build_healpix_window, pixel_window
from skymuse.model._geometry.healpix_rings import build_pixelisation, get_ring_geometry
from skymuse.model._geometry.linear_operators import evaluate_response, tabulate_filter
from skymuse.model._geometry.sky_coordinates import compute_directions
from skymuse.model._geometry.stokes_frame import build_frame_rotation

_FRAMES_BY_LONGITUDE = {"RA": "C", "GLON": "G", "ELON": "E"}
_ANGLE_COUNT = 16


class TracerMaps(NamedTuple):
    """A tracer's transforms, its weighted maps in their convention, and its pixel window by multipole."""

    transform: Transform
    maps: np.ndarray
    pixel_window: np.ndarray


class CrossGeometry:
    """The relation of `tracers` to the pixels of `pairs`. HEALPix tracers put the convergence on the sphere.

    Attributes
    ----------
    overlaps : list of numpy.ndarray
        For each tracer, the product of its weights and the convergence's, on the convergence's pixels.
    areas : numpy.ndarray
        The area of each of those pixels, in sr.
    max_multipole : float
        The highest multipole that all tracers resolve.
    offset : float
        The wavenumber minus the multipole of the theory.
    """

    def __init__(self, pairs: ConvergencePairs, tracers: Sequence[Tracer]) -> None:
        self._pairs, grid = pairs, pairs.grid
        self._is_flat = tracers[0].nside is None
        if any((tracer.nside is None) != self._is_flat for tracer in tracers):
            raise ValueError("the tracers must all be HEALPix maps, or all be images on the fit's pixels")
        self.offset = 0.5 * (pairs.is_curved or not self._is_flat)
        self.areas = np.full(grid.shape, grid.pixel_area)
        if self._is_flat:
            if not isinstance(grid, FlatSky):
                raise ValueError("the fit is on the curved sky, so its tracers must be HEALPix maps")
            for tracer in tracers:
                if tracer.weights.shape != grid.shape:
                    raise ValueError(
                        f"the {tracer.kind} has shape {tracer.weights.shape}, "
                        f"but the convergence has {grid.shape}"
                    )
            self.max_multipole = grid.nyquist
            self.overlaps = [pairs.window * tracer.weights for tracer in tracers]
            return
        self.max_multipole = 2 * min(tracer.nside or 0 for tracer in tracers)
        directions = self._locate_pixels({tracer.frame for tracer in tracers})
        self.overlaps = [
            pairs.window * tracer.weights[build_pixelisation(tracer.nside or 0).vec2pix(directions)]
            for tracer in tracers
        ]

    def build_convergence_transform(self, lmax: int) -> Transform:
        """Return the transforms of the convergence's pixels."""
        if self._is_flat:
            return FlatTransform(self._pairs.grid, lmax, self._pairs.is_periodic, self.offset)
        return SphereTransform(self._sphere_geometry, self.areas, lmax)

    def build_tracer_maps(self, tracer: Tracer, convergence: Transform) -> TracerMaps:
        """Return a tracer in the harmonic basis of `convergence`."""
        maps, lmax, grid = tracer.compute_weighted_maps(), convergence.lmax, self._pairs.grid
        transform = convergence
        if tracer.nside:
            areas = np.broadcast_to(4 * np.pi / tracer.weights.size, tracer.weights.shape)
            transform = SphereTransform(get_ring_geometry(tracer.nside), areas, lmax)
            window = tabulate_filter(build_healpix_window(tracer.nside), lmax)
        else:
            ell, angles = np.arange(lmax + 1)[:, None], np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT
            window = evaluate_response(
                pixel_window(grid).response, ell * np.cos(angles), ell * np.sin(angles)
            )
            window = window.mean(axis=1)
            if tracer.spin:
                rotation = build_frame_rotation(grid, "QU", tracer.stokes_frame, not self._pairs.is_curved)
                maps = maps if rotation is None else np.einsum("abyx,byx->ayx", rotation, maps)
        return TracerMaps(transform, maps, window if tracer.pixel_window else np.ones(lmax + 1))

    def _locate_pixels(self, tracer_frames: set[str | None]) -> np.ndarray:
        """Set the convergence's geometry and areas, and return its pixels' vectors in the tracers' frame."""
        import healpy

        grid = self._pairs.grid
        if isinstance(grid, HealpixSky):
            frame, directions = grid.frame, build_pixelisation(grid.nside).pix2vec(np.arange(grid.shape[0]))
        elif grid.wcs is None or self._pairs.is_periodic:
            raise ValueError("the fit has no sky coordinates, so its tracers must be images on its pixels")
        else:
            frame = _FRAMES_BY_LONGITUDE.get(grid.wcs.wcs.lngtyp)
            directions = np.moveaxis(compute_directions(grid.wcs, *np.indices(grid.shape)), 0, -1)
            steps = np.gradient(directions, axis=(0, 1))
            self.areas = np.nan_to_num(np.linalg.norm(np.cross(*steps), axis=-1))
            directions = np.where(np.isfinite(directions), directions, 3**-0.5)
        frames = {each or frame for each in tracer_frames} - {None}
        if len(frames) > 1:
            raise ValueError(f"the tracers are in the frames {sorted(map(str, frames))}: rotate them to one")
        is_rotated = frame is not None and frames != {frame}
        if is_rotated:
            directions = directions @ healpy.Rotator(coord=[frame, *frames]).mat.T
        if isinstance(grid, HealpixSky) and not is_rotated:
            self._sphere_geometry = get_ring_geometry(grid.nside)
        else:
            self._sphere_geometry = {"loc": np.column_stack(healpy.vec2ang(directions.reshape(-1, 3)))}
        return directions
