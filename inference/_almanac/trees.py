"""The labelled groups of a `SpherePosterior`, built from a run's rows and state."""

from typing import TYPE_CHECKING

import numpy as np

from skymuse.inference._almanac.diagnostics import compute_hanson_ratio, compute_mixing_table
from skymuse.inference._almanac.posterior import FORMAT
from skymuse.inference._almanac.record import SamplerState
from skymuse.inference._hmc.kernels import STATISTIC_DTYPES
from skymuse.inference._storage.arviz_groups import build_draw_group, build_group, build_tree
from skymuse.inference._storage.formats import compute_digest
from skymuse.model import SphereModel
from skymuse.model._almanac.output_maps import compute_aliased_variance, list_map_names

if TYPE_CHECKING:
    import xarray


def build_spectra_group(model: SphereModel, rows: np.ndarray) -> "xarray.Dataset":
    """Return the spectra in `rows`, of shape (draw, chain, column), as views that copy nothing from disk."""
    spectra = np.split(rows[..., len(STATISTIC_DTYPES) :].swapaxes(0, 1), len(model.names), axis=2)
    axes = {name: {"ell": model.ell} for name in model.names}
    return build_draw_group(dict(zip(model.names, spectra, strict=True)), axes, inference_library="skymuse")


def build_statistics_group(rows: np.ndarray) -> "xarray.Dataset":
    """Return the sample statistics in `rows`, of shape (draw, chain, column)."""
    columns = enumerate(STATISTIC_DTYPES.items())
    return build_draw_group({name: np.array(rows[..., index].T, dtype) for index, (name, dtype) in columns})


def build_mixing_group(model: SphereModel, rows: np.ndarray) -> "xarray.Dataset":
    """Return the ESS and R-hat of the spectra in `rows`, and the R-hat of the log-density."""
    table = compute_mixing_table(build_spectra_group(model, rows))
    table["lp_rhat"] = compute_mixing_table(build_statistics_group(rows)[["lp"]]).rhat.item()
    return table


def build_posterior_tree(
    model: SphereModel,
    rows: np.ndarray,
    state: SamplerState,
    mixing_group: "xarray.Dataset",
    *,
    warmup_count: int,
    sample_maps: np.ndarray,
    method_name: str,
    is_converged: bool,
) -> "xarray.DataTree":
    """Return the tree of a finished run. `sample_maps` is one draw of the maps, of shape (map, pixel)."""
    from arviz_stats.base import array_stats

    statistics = build_statistics_group(rows[warmup_count:])
    hanson_ratio = compute_hanson_ratio(state.hanson_moments.mean).reshape(-1, len(model.names))
    diagnostics = mixing_group.assign(
        fmi=("chain", array_stats.bfmi(statistics.energy.values)),
        hanson=(("ell", "element"), hanson_ratio[: model.ell.size]),
    )
    maps = {
        "mean": np.asarray(state.map_moments.mean),
        "std": np.hypot(state.map_moments.std, np.sqrt(compute_aliased_variance(model))[:, None]),
        "sample": sample_maps,
    }
    groups = {
        "posterior": build_spectra_group(model, rows[warmup_count:]).assign_attrs(method=method_name),
        "sample_stats": statistics,
        "warmup_sample_stats": build_statistics_group(rows[:warmup_count]),
        "diagnostics": diagnostics.assign_attrs(
            converged=int(is_converged), cautions="\n".join(model.cautions)
        ),
        "maps": build_group(
            {name: (("map", "pixel"), values) for name, values in maps.items()},
            {"map": list_map_names(model)},
        ),
        "model": _build_model_group(model),
    }
    return build_tree(groups, FORMAT)


def _build_model_group(model: SphereModel) -> "xarray.Dataset":
    """Return the bins, noise and prior of `model`, which likelihoods need, and the digests of its maps."""
    component_maps = [sky for sky in model.maps for _ in sky.traits.components]
    variables = {
        "ell_min": ("ell", model.edges[:-1]),
        "ell_max": ("ell", model.edges[1:] - 1),
        "pseudo": (("spectrum", "ell"), model.pseudo_spectra),
        "aliased": (("spectrum", "ell"), model.aliased),
        "kind": ("component", [sky.kind for sky in component_maps]),
        "unit": ("component", [sky.unit for sky in component_maps]),
        "share": ("component", model.hierarchy.observation.sky_fraction),
        "shapes": (("multipole", "component"), model.shapes),
        "noise": (("multipole", "component"), 1 / (model.hierarchy.observation.precision * model.window**2)),
    }
    if model.prior_scale is not None:
        variables["prior_scale"] = (("ell", "component", "other_component"), model.prior_scale)
    coordinates = {"ell": model.ell, "spectrum": model.names, "component": model.components}
    map_digests = " ".join(compute_digest(np.ma.getdata(sky.values)) for sky in model.maps)
    attributes = {
        "q": model.q or 0.0,
        "total_power_exponent": -len(model.components) if model.q is None else 0,
        "nside": model.nside,
        "band_limit": model.band_limit,
        "maps": map_digests,
    }
    return build_group(variables, coordinates, **attributes)
