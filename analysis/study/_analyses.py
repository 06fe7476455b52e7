"""The analyses of a study: its combinations of a mitigation and a maximum multipole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.study.settings import StudySettings
from skymuse.model._defaults import HardeningName

# The named arrays that `AnalysisRunner.fit_skies` returns and describes.
AnalysisRecord = Mapping[str, np.ndarray]
# The indices of a sky's two maps in `SkyGroup.maps`.
GAUSSIAN = 0
NON_GAUSSIAN = 1


class Analysis(NamedTuple):
    """One configuration of the fit. The mitigation is "none" for the analyses of Doohan et al."""

    mitigation: str
    lmax: int

    @property
    def name(self) -> str:
        """The prefix of the analysis's files in the work directory."""
        return f"{self.mitigation}-{self.lmax}"

    @property
    def has_non_gaussian_simulations(self) -> bool:
        return self.mitigation == "simulated"

    @property
    def has_separate_bands(self) -> bool:
        return self.mitigation == "bands"

    @property
    def hardening(self) -> HardeningName:
        """The solver's hardening. Every other mitigation of the ILC map is tested alone."""
        return "auto" if self.mitigation in ("hardened", "bands") else "none"

    def build_ilc_settings(self, settings: StudySettings) -> IlcSettings:
        """Return `settings.ilc` with the mitigation's masking thresholds or nulled component."""
        updates: dict[str, dict[str, Any]] = {
            "deep-mask": {
                "flux_cut_mjy": settings.deep_flux_cut_mjy,
                "mass_cut_msun": settings.deep_mass_cut_msun,
            },
            "null-tsz": {"null": ["tsz"]},
            "null-cib": {"null": ["cib"]},
        }
        return settings.ilc.model_copy(update=updates.get(self.mitigation, {}))


def list_analyses(settings: StudySettings) -> list[Analysis]:
    """Return the analyses of a study, ordered so that those with the same ILC settings are adjacent."""
    mitigations = sorted(
        set(settings.cures) - {"none"}, key=lambda name: (name not in ("hardened", "simulated"), name)
    )
    lmax_values = {*settings.lmax, settings.cure_lmax} if mitigations else set(settings.lmax)
    unmitigated = [Analysis("none", lmax) for lmax in sorted(lmax_values)]
    return unmitigated + [Analysis(mitigation, settings.cure_lmax) for mitigation in mitigations]
