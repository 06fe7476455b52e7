"""Sample Almanac's largest published problem on JAX's default device, and compare its spectra with the truth.

That is two shear bins at nside 1024, with every multipole up to 2048 free.
"""

import argparse
import sys
import time

import jax
import numpy as np
from sphere import count_coordinates
from sphere_skies import compute_shear_spectra, simulate_cmb_map, simulate_shear_maps

from skymuse.inference import Almanac, SpherePosterior
from skymuse.model import SphereModel, fiducial_spectra

TARGET_ESS = 200
BAND_COUNT = 8
# The chance that one of 24 unit normals exceeds this is 0.15%.
MAX_PULL = 4.0


def compute_band_pulls(
    posterior: SpherePosterior, true_spectra: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the edges of logarithmic bands, and each spectrum's ratio to the truth and its pull."""
    ell = posterior.ell
    edges = np.geomspace(ell[-1] / 64, ell[-1] + 1, BAND_COUNT + 1)
    is_in_band = np.digitize(ell, edges)[:, None] == np.arange(1, BAND_COUNT + 1)[None, :]
    weights = is_in_band * ell[:, None] * np.gradient(ell)[:, None]
    weights = weights[:, is_in_band.any(axis=0)]
    rows = {}
    for name, expected in true_spectra.items():
        ratios = (np.concatenate(posterior.spectra[name]) / expected[ell]) @ (weights / weights.sum(axis=0))
        rows[name] = np.stack([ratios.mean(axis=0), (ratios.mean(axis=0) - 1) / ratios.std(axis=0)])
    return edges, rows


def sample_problem(
    field: str, nside: int, bins: int | None, chain_count: int, draw_count: int, noise_uk: float
) -> bool:
    """Print the timings, the mixing and the pulls, and return whether the spectra match the truth."""
    if field == "shear":
        maps, true_spectra = simulate_shear_maps(nside), compute_shear_spectra(np.arange(2 * nside + 1))
        shapes = np.tile(true_spectra["E1E1"][:, None], 4)
    else:
        maps, true_spectra = [simulate_cmb_map(nside, noise_uk=noise_uk)], {"TT": fiducial_spectra().tt}
        shapes = true_spectra["TT"][:, None]
    start = time.perf_counter()
    model = SphereModel(maps, 2 * nside, bins=bins, shapes=shapes, band_limit=2 * nside)
    model_seconds = time.perf_counter() - start
    print(f"{count_coordinates(model):,} parameters, {model.ell.size} bins; model in {model_seconds:.0f} s")
    sampler = Almanac(
        model, num_chains=chain_count, min_ess=TARGET_ESS, max_draws=draw_count, progress_bar=False
    )
    posterior = sampler.run(jax.random.key(0))
    seconds = time.perf_counter() - start
    diagnostics = posterior.diagnostics()
    gradient_count = float(posterior.tree["sample_stats"]["n_steps"].sum())
    kept_count = chain_count * diagnostics["draws"]
    ess = posterior.summary().ess
    print(
        f"{kept_count} draws of {gradient_count / kept_count:.0f} gradients in {seconds:.0f} s, with the "
        f"model, compilation and warm-up; acceptance {diagnostics['acceptance_rate']:.2f}, "
        f"{diagnostics['divergences']} divergences, R-hat up to {diagnostics['max_rhat']:.3f}; "
        f"ESS {ess.min():.0f} at worst, {ess.median():.0f} in the median"
    )
    if posterior.converged:
        print(f"converged to an ESS of {TARGET_ESS} in {seconds:.0f} s")
    else:
        # This charges the set-up to the gradients, so it overstates their cost.
        sampling_seconds = (seconds - model_seconds) * gradient_count / diagnostics["gradients"]
        total_seconds = seconds + sampling_seconds * max(TARGET_ESS / ess.min() - 1, 0)
        print(f"by extrapolation, the least ESS reaches {TARGET_ESS} in {total_seconds / 60:.0f} minutes")
    edges, rows = compute_band_pulls(posterior, true_spectra)
    print("bands from l =", edges.round().astype(int))
    for name, (ratios, pulls) in rows.items():
        print(f"{name} over the truth {ratios.round(3)}, in sigma {pulls.round(1)}", flush=True)
    return all(np.all(np.abs(pulls) < MAX_PULL) for _, pulls in rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--field", choices=("shear", "temperature"), default="shear")
    parser.add_argument("--nside", type=int, default=1024)
    parser.add_argument("--bins", type=int, default=1, help="their width, or 0 for the default bins")
    parser.add_argument("--chains", type=int, default=2)
    parser.add_argument("--draws", type=int, default=100, help="the limit for each chain, after warm-up")
    parser.add_argument("--noise", type=float, default=10.0, help="of the temperature, in uK in each pixel")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind)
    if not sample_problem(
        arguments.field,
        arguments.nside,
        arguments.bins or None,
        arguments.chains,
        arguments.draws,
        arguments.noise,
    ):
        sys.exit(f"a band is more than {MAX_PULL:g} sigma from the truth")
