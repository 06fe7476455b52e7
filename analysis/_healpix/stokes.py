"""The columns of HEALPix maps and masks that belong to each Stokes parameter."""

from collections.abc import Sequence
from pathlib import Path

from skymuse.analysis._healpix.column_names import find_spin_2_names, is_auxiliary, is_paired
from skymuse.analysis._healpix.files import ColumnTerm
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.units import compute_microkelvin_factor
from skymuse.analysis._io.labels import classify_label
from skymuse.analysis._settings.ilc import BandFile


def list_temperature_terms(
    components: Sequence[BandFile], unit: str | None, ghz: float | None
) -> list[ColumnTerm]:
    """Return the columns whose sum is the temperature in uK. `unit` overrides the headers."""
    headers = [HealpixHeader.from_path(component.file) for component in components]
    return [
        ColumnTerm(header, header.scalar_name, compute_microkelvin_factor(component, unit, ghz))
        for header, component in zip(headers, components, strict=True)
    ]


def list_polarisation_terms(
    components: Sequence[BandFile], unit: str | None, ghz: float | None, convention: str | None
) -> list[list[ColumnTerm]]:
    """Return the columns whose sum is Q, and those whose sum is U, in uK and with COSMO signs.

    A file with one scalar map, such as a Compton y, is an unpolarised component of a sum.

    Raises
    ------
    ValueError
        If no file has Q and U, a file's columns are ambiguous, or `convention` contradicts a header.
    """
    terms: list[list[ColumnTerm]] = [[], []]
    for component in components:
        header = HealpixHeader.from_path(component.file)
        sky_names = [name for name in header.columns if not is_auxiliary(name)]
        if len(sky_names) == 1 and not is_paired(sky_names[0]):
            continue
        names = find_spin_2_names("polarisation", sky_names)
        if [classify_label(name).stokes for name in names] != ["Q", "U"]:
            raise ValueError(
                f"{header.path} needs one column named Q and one named U, but has {', '.join(header.columns)}"
            )
        signs = 1, (-1 if header.resolve_convention(convention) == "iau" else 1)
        for plane_terms, name, sign in zip(terms, names, signs, strict=True):
            plane_terms.append(
                ColumnTerm(header, name, sign * compute_microkelvin_factor(component, unit, ghz, name))
            )
    if not terms[0]:
        raise ValueError(f"{components[0].file} has no columns Q and U: give an IQU map, or --stokes T")
    return terms


def list_mask_headers(path: Path, stokes: str) -> list[HealpixHeader]:
    """Return a header with one column for each of the file's masks that applies to any of `stokes`."""
    header = HealpixHeader.from_path(path)
    names = [name for name in header.get_mask_names() if classify_label(name).stokes in ("P", "Q", "U")]
    if stokes == "T" or not names:
        return [HealpixHeader.from_mask_path(path)]
    headers = [header._replace(columns={name: header.columns[name]}) for name in names]
    return [HealpixHeader.from_mask_path(path), *headers] if "T" in stokes else headers
