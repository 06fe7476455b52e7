"""Convert bandpowers to SACC, with the data types and conventions that firecrown reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from skymuse.inference import Bandpowers
from skymuse.inference._likelihood.bandpowers import FIT_THEORY
from skymuse.model._core.optional_imports import import_optional_dependency
from skymuse.model._cosmology.components import (
    CMB_LENSING_KINDS,
    GALAXY_KINDS,
    Component,
    get_field_name,
    list_components,
)
from skymuse.model._galaxies.redshift_distribution import extend_to_bin_edges
from skymuse.model._sky.spectra import CMB, CROSS, E_MODES

# By kind of field, SACC's source and property, in the order that they take in a data type's name.
_QUANTITIES = {
    "temperature": ("cmb", "temperature"),
    "polarisation": ("cmb", "polarization"),
    "lensing": ("cmb", "convergence"),
    "convergence": ("cmb", "convergence"),
    "shear": ("galaxy", "shear"),
    "density": ("galaxy", "density"),
}
_SPIN_2_KINDS = ("polarisation", "shear")


def to_sacc(bandpowers: Bandpowers, redshifts: Mapping[str, Any] | None = None) -> Any:
    """Convert bandpowers to a `sacc.Sacc`. Lensing is given as convergence.

    Every window sums to 1, so the likelihood does not depend on whether a reader normalises them. Each value,
    its window and its covariance are divided by the original sum, which the tag `window_sum` holds. A fit's
    CMB spectra keep their values instead, and their windows gain a weight at l = 0, where the theory must
    be zero. A bandpower's windows on other spectra are omitted.

    Parameters
    ----------
    bandpowers
        Bandpowers with a Gaussian likelihood, from `Bandpowers.remove_skew`.
    redshifts
        By the name of each density or shear: z and n(z), with shape (2, rows).
    """
    sacc = import_optional_dependency("sacc", "export")
    data = sacc.Sacc()
    windows = bandpowers.windows
    factors = np.ones(bandpowers.estimate.size)
    theory_names = {
        name: name if name in windows.pairs else FIT_THEORY[name][0] for name in bandpowers.spectrum
    }
    for component in list_components(
        {theory_name: windows.pairs[theory_name] for theory_name in theory_names.values()}
    ):
        if _get_tracer_name(component) not in data.tracers:
            _add_tracer(data, component, redshifts or {}, windows.lmax)
    for name, theory_name in theory_names.items():
        rows = np.flatnonzero(bandpowers.spectrum == name)
        weights = windows.matrices[theory_name][rows].toarray()
        multipoles = np.arange(weights.shape[1])
        if name == "PP":
            factors[rows] = _compute_convergence_factor(bandpowers.ell[rows])
            weights *= factors[rows, None] / _compute_convergence_factor(multipoles)
        elif theory_name != name:
            # These windows are negative in the damping tail, so their sums can be near zero or negative,
            # and dividing by them would leave values that are far from C_l.
            weights[:, 0] += 1 - weights.sum(axis=1)
        window_sums = weights.sum(axis=1)
        factors[rows] /= window_sums
        window = sacc.BandpowerWindow(multipoles, weights.T / window_sums)
        pair = sorted(
            windows.pairs[theory_name],
            key=lambda component: list(_QUANTITIES).index(_get_observable(component)),
        )
        for index, row in enumerate(rows):
            data.add_data_point(
                _build_data_type(sacc, pair),
                tuple(map(_get_tracer_name, pair)),
                factors[row] * bandpowers.estimate[row],
                ell=float(bandpowers.ell[row]),
                window=window,
                window_ind=index,
                window_sum=window_sums[index],
                unlensed=int(pair[0].kind == "unlensed"),
            )
    order = np.concatenate([np.flatnonzero(bandpowers.spectrum == name) for name in theory_names])
    data.add_covariance((bandpowers.covariance * np.outer(factors, factors))[np.ix_(order, order)])
    for name, theory_name in theory_names.items():
        if theory_name != name:
            data.metadata[str(name)] = "unlensed: compare it with the unlensed theory, zero at l = 0"
    return data


def absorb_te_windows(bandpowers: Bandpowers, theory: Mapping[str, np.ndarray]) -> Bandpowers:
    """Remove from a fit's other bandpowers their windows on TE, which SACC cannot hold.

    Unlike the windows on other spectra, these do not sum to zero: a fit infers part of its gain from the size
    of TE's oscillations within bins. TE is taken to be that of `theory`, scaled like the measured TT and EE.
    """
    matrices, te_name = bandpowers.windows.matrices, FIT_THEORY[CROSS][0]
    if te_name not in matrices:
        return bandpowers
    ell = np.arange(matrices[te_name].shape[1])
    terms = matrices[te_name].toarray() * theory[te_name][ell] * (bandpowers.spectrum != CROSS)[:, None]
    auto_names = [name for name in (CMB, E_MODES) if name in bandpowers.spectrum]
    if not auto_names:
        return replace(bandpowers, estimate=bandpowers.estimate - terms.sum(axis=1))
    errors = np.sqrt(np.diag(bandpowers.covariance))
    mixing = np.eye(errors.size)
    for name in auto_names:
        rows, theory_name = np.flatnonzero(bandpowers.spectrum == name), FIT_THEORY[name][0]
        windows = matrices[theory_name][rows]
        predicted = windows @ theory[theory_name][: windows.shape[1]]
        sums = np.add.reduceat(terms, [0, *bandpowers.ell_min[rows[1:]].astype(int)], axis=1)
        mixing[:, rows] += sums / (len(auto_names) * predicted)
    # In units of the errors, since those of the spectra differ by many orders of magnitude.
    inverse = errors[:, None] * np.linalg.inv(mixing * errors / errors[:, None]) / errors
    return replace(
        bandpowers,
        estimate=inverse @ bandpowers.estimate,
        covariance=inverse @ bandpowers.covariance @ inverse.T,
    )


def _get_observable(component: Component) -> str:
    """Return a component's key in `_QUANTITIES`, which is the same whether or not it is lensed."""
    if component.kind != "unlensed":
        return component.kind
    return "temperature" if component.name == "T" else "polarisation"


def _compute_convergence_factor(ell: np.ndarray) -> np.ndarray:
    """Return the convergence's C_l over the potential's, or 1 at l = 0."""
    return np.maximum(ell * (ell + 1.0) / 2, 1) ** 2


def _build_data_type(sacc: Any, pair: list[Component]) -> str:
    """Return the standard name of a spectrum, such as galaxy_shearDensity_cl_e."""
    sources, properties = (
        list(dict.fromkeys(names))
        for names in zip(*(_QUANTITIES[_get_observable(component)] for component in pair), strict=True)
    )
    modes = "".join(
        component.name[0].lower() for component in pair if _get_observable(component) in _SPIN_2_KINDS
    )
    return sacc.build_data_type_name(sources, properties, "cl", modes or None)


def _get_tracer_name(component: Component) -> str:
    """Return the name of a component's tracer, which is the same for the E and B modes of a field."""
    fit_tracers = {"unlensed": f"unlensed_{_get_observable(component)}", "lensing": "convergence"}
    return fit_tracers.get(component.kind, component.kind + component.name[1:])


def _add_tracer(data: Any, component: Component, redshifts: Mapping[str, Any], lmax: int) -> None:
    """Add a component's tracer to the `sacc.Sacc` in `data`."""
    tracer = _get_tracer_name(component)
    quantity = "_".join(_QUANTITIES[_get_observable(component)])
    if component.kind in GALAXY_KINDS:
        if (name := get_field_name(component)) not in redshifts:
            raise ValueError(f"the {component.kind} {name} needs a redshift distribution")
        data.add_tracer("NZ", tracer, *extend_to_bin_edges(redshifts[name]), quantity=quantity)
    elif component.kind == "unlensed":
        # Firecrown takes every Map tracer for CMB lensing, and rejects the file if one has no such data.
        data.add_tracer("Misc", tracer, quantity=quantity)
    else:
        spin = 2 if component.kind in _SPIN_2_KINDS else 0
        unit = "none" if component.kind in CMB_LENSING_KINDS else "uK_CMB"
        ell = np.arange(lmax + 1)
        beam = np.ones(lmax + 1)
        data.add_tracer("Map", tracer, spin, ell, beam, map_unit=unit, quantity=quantity)
