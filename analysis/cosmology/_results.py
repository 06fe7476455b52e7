"""The result files of the commands `fit`, `sphere`, `cross-correlate` and `cosmology`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from skymuse.analysis._commands.blinding import check_not_blind
from skymuse.analysis._commands.patch_fits import check_single_fit
from skymuse.inference import Bandpowers, CrossSpectra, Result, SpherePosterior
from skymuse.inference._almanac import posterior
from skymuse.inference._likelihood.from_fit import build_stored_bandpowers
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._muse import storage
from skymuse.inference._storage.formats import Format, open_tree
from skymuse.model._sky.spectra import B_MODES

SPHERE_BANDPOWERS_NAME = "bandpowers.npz"
CROSS_SPECTRA_NAME = "cross_spectra.npz"
COSMOLOGY_NAME = "cosmology.nc"
COSMOLOGY_FORMAT = Format("cosmology", 1)


class StoredSpectra(NamedTuple):
    """A fit's bandpowers or a sphere's posterior or estimate, with the digests of the maps that it measures.

    A fit also has its Stokes parameters, and a digest of its shape and WCS. A result on the sphere has the
    model's cautions, and the kind and unit of each component. Cross-spectra have their tracers' digests.
    """

    result: Bandpowers | SpherePosterior | SphereEstimate
    map_digests: set[str]
    stokes: str | None = None
    footprint: str | None = None
    cautions: Sequence[str] = ()
    units: Sequence[tuple[str, str]] = ()
    tracer_digests: frozenset[str] = frozenset()

    @property
    def names(self) -> list[str]:
        """The distinct names of the spectra."""
        if isinstance(self.result, Bandpowers):
            return list(dict.fromkeys(self.result.spectrum.tolist()))
        return list(self.result.pairs) if isinstance(self.result, SphereEstimate) else self.result.names


def check_independence(results: Sequence[StoredSpectra], spectra: Sequence[str] | None) -> None:
    """Raise `ValueError` if two results are of one map, or measure one of `spectra` on the same sky."""
    for first, second in combinations(results, 2):
        if _shares_cross_correlated_sky(first, second) or _shares_cross_correlated_sky(second, first):
            raise ValueError(
                "a cross-correlation and another result share a map or a sky, and their covariance is not "
                "known: use one of them, and give all tracers of a fit to one `skymuse cross-correlate`"
            )
        if first.map_digests & second.map_digests:
            raise ValueError("two of the results are of the same map, which would then count twice")
        shared = [name for name in first.names if name in second.names and name in (spectra or first.names)]
        if shared and first.footprint == second.footprint and first.stokes != second.stokes:
            raise ValueError(
                f"the fits of {first.stokes} and of {second.stokes} have the same pixels, so their "
                f"{', '.join(shared)} would count twice: use one fit of TQU, or leave that out of `spectra`"
            )


def _shares_cross_correlated_sky(cross: StoredSpectra, other: StoredSpectra) -> bool:
    """Return whether `cross` holds cross-spectra, and `other` measures the same convergence or tracer."""
    if not cross.tracer_digests:
        return False
    has_same_tracer = not cross.tracer_digests.isdisjoint(other.tracer_digests)
    return not other.map_digests.isdisjoint(cross.map_digests | cross.tracer_digests) or (
        cross.footprint == other.footprint and (has_same_tracer or cross.stokes != other.stokes)
    )


def list_default_spectra(bandpowers: Bandpowers) -> list[str]:
    """Return the names of a fit's spectra but BB."""
    return [name for name in dict.fromkeys(bandpowers.spectrum.tolist()) if name != B_MODES]


def get_result_path(path: Path) -> Path:
    """Return the result file of an output directory, or `path` itself if it is a file."""
    return path / "result.nc" if path.is_dir() else path


@contextmanager
def open_stored_spectra(path: Path, needs_chains: bool = False) -> Iterator[StoredSpectra]:
    """Open a result file or an output directory. A chain's draws are read lazily, while it is open.

    Unless `needs_chains` is set, the bandpowers that `sphere` writes beside its chains replace those.
    """
    cross_path = path / CROSS_SPECTRA_NAME if path.is_dir() else path
    if cross_path.suffix == ".npz" and cross_path.name != SPHERE_BANDPOWERS_NAME and cross_path.is_file():
        cross = CrossSpectra.load(cross_path)
        yield StoredSpectra(
            cross.to_bandpowers(),
            {cross.map_digest},
            cross.stokes,
            cross.footprint,
            tracer_digests=frozenset(cross.tracer_digests.tolist()),
        )
        return
    check_single_fit(path)
    check_not_blind(path if path.is_dir() else path.parent)
    result_path = get_result_path(path)
    estimate_path = result_path.with_name(SPHERE_BANDPOWERS_NAME)
    has_estimate = result_path.name in ("result.nc", SPHERE_BANDPOWERS_NAME) and estimate_path.is_file()
    if has_estimate and (result_path == estimate_path or not result_path.exists()):
        if needs_chains:
            raise ValueError(f"{path} has no chain on which to train a flow: use the Gaussian likelihood")
        yield _load_estimate(estimate_path)
        return
    with open_tree(result_path, storage.FORMAT, posterior.FORMAT) as tree:
        if "muse" not in tree:
            model = tree["model"].to_dataset()
            chains = StoredSpectra(
                SpherePosterior(tree),
                set(model.attrs["maps"].split()),
                cautions=tree["diagnostics"].attrs["cautions"].splitlines(),
                units=list(zip(model["kind"].values, model["unit"].values, strict=True)),
            )
            estimate = _load_estimate(estimate_path) if has_estimate and not needs_chains else chains
            if estimate.map_digests != chains.map_digests:
                raise ValueError(f"{estimate_path} and {result_path} are of different maps: remove the older")
            yield estimate
        elif "windows" in tree:
            group = tree["windows"].to_dataset()
            bandpowers = build_stored_bandpowers(group, Result(**storage.read_result_fields(tree)))
            yield StoredSpectra(
                bandpowers, {group.attrs["maps"]}, group.attrs.get("stokes"), group.attrs.get("footprint")
            )
        else:
            raise ValueError(
                f"{path} has no windows: use the result of `skymuse fit`, or fit_bandpowers in Python"
            )


def _load_estimate(path: Path) -> StoredSpectra:
    """Read the bandpowers of `skymuse sphere`."""
    estimate = SphereEstimate.load(path)
    units = list(zip(estimate.kinds, estimate.units, strict=True))
    return StoredSpectra(
        estimate, set(estimate.map_digests), cautions=estimate.cautions.tolist(), units=units
    )
