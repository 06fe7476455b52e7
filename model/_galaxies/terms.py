"""The physical terms whose weighted sum is an observed density or shear, and their nuisance parameters.

density = bias * clustering + velocity + magnification * convergence
shear = (1 + m) * (lensing + A_IA * alignment)
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from skymuse.model._galaxies.redshift_distribution import RedshiftDistribution

ALIGNMENT_AMPLITUDE = "A_IA"
ALIGNMENT_SLOPE = "eta_IA"

type Effect = Literal["clustering", "velocity", "convergence", "lensing", "alignment"]

_EFFECTS_BY_KIND: dict[str, tuple[Effect, ...]] = {
    "density": ("clustering", "velocity", "convergence"),
    "shear": ("lensing", "alignment"),
    "convergence": ("convergence",),
}


class ProjectedField(NamedTuple):
    """A "density" or "shear" with its redshift distribution, or the CMB's "convergence", which has none."""

    kind: str
    distribution: RedshiftDistribution | None


class Term(NamedTuple):
    """One effect in the field with the name `field_name`, which is of the given `kind`."""

    field_name: str
    kind: str
    effect: Effect

    @property
    def shift_name(self) -> str:
        """The name of the parameter that shifts the field's redshift distribution."""
        return f"shift_{self.field_name}"

    @property
    def kernel_parameters(self) -> tuple[str, ...]:
        """The nuisance parameters on which the term's radial kernel depends."""
        return (self.shift_name, ALIGNMENT_SLOPE) if self.effect == "alignment" else (self.shift_name,)

    def compute_weight(self, values: Mapping[str, Any]) -> Any:
        """Return the term's coefficient in its field. A missing systematic parameter is 0."""
        if self.kind == "shear":
            amplitude = values.get(ALIGNMENT_AMPLITUDE, 0.0) if self.effect == "alignment" else 1.0
            return amplitude * (1 + values.get(f"m_{self.field_name}", 0.0))
        if self.effect == "clustering":
            return values[f"bias_{self.field_name}"]
        if self.kind == "density" and self.effect == "convergence":
            return values.get(f"magnification_{self.field_name}", 0.0)
        return 1.0


def list_terms(fields: Mapping[str, ProjectedField]) -> list[Term]:
    """Return the terms of all `fields`, which are keyed by name."""
    return [
        Term(name, field.kind, effect)
        for name, field in fields.items()
        for effect in _EFFECTS_BY_KIND[field.kind]
    ]
