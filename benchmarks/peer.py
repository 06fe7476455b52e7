"""CMBLensing.py as a baseline, if it is importable: its lensing, and its MAP of an unmasked map.

It works in float64 and is slower than the Julia original, which has a published 13 to 16 ms for one
256 x 256 lensing. State this wherever a ratio is quoted.
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from timing import measure_best_time

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import FlatSky, Instrument, InstrumentPriors, LensingModel, fiducial_polarisation
from skymuse.model._defaults import Stokes

PIXEL_ARCMIN = 2.25
# The default experiment of CMBLensing.py, for which its tolerances are tuned.
INSTRUMENT = Instrument(3.0, ell_knee=100.0, alpha_knee=-3.0)


class PeerSolution(NamedTuple):
    """The MAP potential after `step_count` steps, and its wall time without compilation."""

    step_count: int
    seconds: float
    phi: np.ndarray


class PeerBenchmark(NamedTuple):
    """The problem that CMBLensing.py solved, its time for one lensing, and its solutions."""

    model: LensingModel
    data: np.ndarray
    lensing_seconds: float
    solutions: list[PeerSolution]


def run_peer(
    side: int, step_counts: Sequence[int], use_line_search: bool = True, stokes: Stokes = "T"
) -> PeerBenchmark | None:
    """Solve from a cold start for each of `step_counts`. Return None if CMBLensing.py is not importable.

    The line search is its default. Without it a step is faster, but the iteration may not converge.
    """
    if find_spec("cmb_lensing") is None:
        return None
    grid = FlatSky((side, side), PIXEL_ARCMIN)
    # Its mixing matrix needs the inverse of BB, so the sky has the tensors of its own simulations.
    model = LensingModel(
        grid,
        INSTRUMENT,
        stokes=stokes,
        polarisation=fiducial_polarisation()._replace(bb=np.maximum(fiducial_polarisation(0.2).bb, 1e-14)),
        instrument_priors=InstrumentPriors(polarisation_angle_deg=0),
        lmin=2,
        periodic=True,
        foregrounds=False,
        pixel_window=False,
    )
    sky = model.simulate(jax.random.key(0))
    forecast, basis = Forecast(model), model.observation.basis
    inputs = {
        "data": basis.to_fields(np.fft.rfft2(np.asarray(sky["data"], float))),
        "phi": np.asarray(sky["phi"], float),
        "unlensed": basis.extract_diagonal(forecast.variances.lensed),
        "pp": forecast.variances.potential,
        "lensed": basis.extract_diagonal(forecast.lensed_variance),
        "noise": model.observation.noise,
        "band": np.array(model.observation.band),
        "beam": model.observation.transfer,
    }
    # It runs in a subprocess, because importing it enables float64 for the whole process.
    with TemporaryDirectory() as directory_name:
        exchange_path = Path(directory_name, "exchange.pickle")
        exchange_path.write_bytes(pickle.dumps((inputs, tuple(step_counts), use_line_search)))
        subprocess.run([sys.executable, __file__, exchange_path], check=True)
        outputs = pickle.loads(exchange_path.read_bytes())
    if outputs is None:
        return None
    lensing_seconds, solutions = outputs
    return PeerBenchmark(model, sky["data"], lensing_seconds, [PeerSolution(*values) for values in solutions])


def _time_peer(inputs: dict[str, np.ndarray], step_counts: Sequence[int], use_line_search: bool) -> Any:
    """Return the seconds of one lensing and the fields of each `PeerSolution`, or None on an ImportError."""
    try:
        from cmb_lensing import dataset, fields, lense_flow, map_joint, matrix_operators, simulate, util
    except ImportError as error:
        print(f"CMBLensing.py is installed, but cannot be imported: {error}", file=sys.stderr)
        return None

    shape = inputs["phi"].shape
    is_polarised = inputs["data"].ndim == 3
    pixel_radians = float(np.radians(PIXEL_ARCMIN / 60))
    geometry = {
        "nside": shape[0],
        "theta_pix": PIXEL_ARCMIN,
        "pix_width": pixel_radians,
        "fourier_weights": util.get_fourier_weights(shape),
    }
    arrays = {name: jnp.asarray(values) for name, values in inputs.items()}

    def build_scalar_operator(values: jax.Array) -> Any:
        return matrix_operators.DiagonalScalar(scalar_matrix=values, **geometry)

    def build_operator(values: jax.Array) -> Any:
        if not is_polarised:
            return build_scalar_operator(values)
        e_values, b_values = jnp.broadcast_to(values, arrays["data"].shape)
        return matrix_operators.DiagonalEB(matrix_EE=e_values, matrix_BB=b_values, **geometry)

    def build_scalar_field(modes: jax.Array) -> Any:
        return fields.FlatS0(scalar_matrix=modes, **geometry)

    # The mixing matrix and preconditioner of CMBLensing.py, with N0 halved as in its simulations.
    unlensed, lensed, noise, band, beam = (
        arrays[name] for name in ("unlensed", "lensed", "noise", "band", "beam")
    )
    zeros = jnp.zeros_like(band)
    if is_polarised:
        data = fields.FlatS2(polar_matrix_1=arrays["data"][0], polar_matrix_2=arrays["data"][1], **geometry)
        mixing = jnp.stack(simulate.get_d_matrix(band + 1, zeros, *unlensed, zeros, zeros, *noise)[2:])
        n0 = simulate.polar_quadratic_estimate(
            *unlensed, *lensed, *noise, band, band, beam, beam, pixel_radians
        )
    else:
        data = build_scalar_field(arrays["data"])
        mixing = simulate.get_d_tt_matrix(unlensed, zeros, noise, 1.0, 1.0)
        n0 = simulate.scalar_quadratic_estimate(noise, unlensed, lensed, band, beam, pixel_radians)
    problem = (dataset.DataSetEB if is_polarised else dataset.DataSetT)(
        fid_r=0.0,
        fid_a_phi=1.0,
        data=data,
        noise_covariance=build_operator(noise),
        field_covariance=build_operator(unlensed),
        phi_covariance=build_scalar_operator(arrays["pp"]),
        mask=build_operator(band),
        beam=build_operator(beam),
        mixing_d=build_operator(mixing),
        quadratic_estimate=build_scalar_operator(n0 / 2),
        **geometry,
    )

    def solve_map(step_count: int) -> tuple[int, float, np.ndarray]:
        start = time.perf_counter()
        modes = np.asarray(map_joint.map_joint(problem, step_count, not use_line_search)[1].scalar_matrix)
        return step_count, time.perf_counter() - start, np.fft.irfft2(modes, shape, (0, 1))

    solve_map(2)  # compiles both the first step and the later ones
    phi = build_scalar_field(jnp.fft.rfft2(arrays["phi"]))
    maps = [fields.map(field) for field in (fields.eb2qu(data) if is_polarised else data, phi)]
    # Without jax.jit, its lensing spends most of its time outside compiled code.
    lensing_seconds = measure_best_time(jax.jit(lense_flow.lense_flow), *maps, repeats=3)
    return lensing_seconds, [solve_map(step_count) for step_count in step_counts]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(_time_peer(*pickle.loads(path.read_bytes()))))
