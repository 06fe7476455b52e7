"""Checks that a model's sites, and the choice of its parameters, define a problem that can be simulated."""

from collections.abc import Mapping, Sequence

from skymuse.inference._problem.roles import Roles
from skymuse.inference._problem.sites import ModelError, Site


def select_parameters(sites: Mapping[str, Site], params: Sequence[str] | None) -> list[str]:
    """Return `params` without duplicates, or the sites with the hint "parameter" if it is None."""
    unobserved = [name for name, site in sites.items() if not site.observed]
    if params is None:
        params = [name for name in unobserved if sites[name].infer.get("parameter")]
    names = list(dict.fromkeys(params))
    for name in names:
        if name not in unobserved:
            raise ModelError(f"'{name}' is not an unobserved sample site: choose params from {unobserved}")
    if not names:
        raise ModelError(f"name the sites to estimate with params=[...], from {unobserved}")
    return names


def check_roles(sites: Mapping[str, Site], roles: Roles, parameters: Sequence[str]) -> None:
    """Raise `ModelError` if the model has no data, or has a latent that cannot be drawn."""
    if not roles.data:
        candidates = [name for name in roles.latents or sites if name not in parameters]
        raise ModelError(
            "the model has no observed site that depends on its parameters: pass the data to one of "
            f"{candidates}"
        )
    for name in roles.latents:
        if not sites[name].is_proper:
            raise ModelError(f"latent '{name}' has a flat prior, so it cannot be simulated")


def check_self_simulation(sites: Mapping[str, Site], roles: Roles) -> None:
    """Raise `ModelError` if a scale or a factor makes the model's density differ from its draws."""
    for name in (*roles.latents, *roles.data):
        if sites[name].is_scaled:
            raise ModelError(
                f"site '{name}' is scaled in the density but not in the draws: give MUSE a simulator"
            )
    for name in roles.penalties:
        if not sites[name].infer.get("density_only"):
            raise ModelError(f"factor '{name}' changes the density but not the draws: give MUSE a simulator")


def check_simulator(
    sites: Mapping[str, Site], simulator_sites: Mapping[str, Site], parameters: Sequence[str]
) -> None:
    """Raise `ModelError` if the simulator lacks a parameter, or adds one with an improper prior."""
    for name in parameters:
        if name not in simulator_sites:
            raise ModelError(f"the simulator has no sample site '{name}', so its draws cannot depend on it")
        if name not in sites and not simulator_sites[name].is_proper:
            raise ModelError(f"only the simulator has '{name}', so that site needs a proper prior")
