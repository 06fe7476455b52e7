"""Rewrite the fiducial spectra with CAMB: `python -m skymuse.model.data.compute_fiducial`."""

from pathlib import Path

import camb
import numpy as np

from skymuse.model._cosmology.parameters import TENSOR_OPTIONS, build_camb_arguments

__all__: list[str] = []

_LMAX = 10_000


def _write_fiducial_spectra() -> None:
    """Compute the unlensed spectra of Planck 2018's best fit, and write them beside this file."""
    settings = camb.set_params(
        **build_camb_arguments({}), lmax=_LMAX + 500, lens_potential_accuracy=8, halofit_version="mead2016"
    )
    results = camb.get_results(settings)
    tt, ee, _, te = results.get_unlensed_scalar_cls(_LMAX, CMB_unit="muK", raw_cl=True).T
    potential = results.get_lens_potential_cls(_LMAX, raw_cl=True)[:, 0]
    _write_table("planck2018.csv", {"unlensed TT C_l [uK^2 sr]": tt, "PP C_l [rad^4 sr]": potential})

    settings = camb.set_params(
        **build_camb_arguments({}),
        r=1,
        nt=0,
        WantTensors=True,
        **TENSOR_OPTIONS,
    )
    bb = camb.get_results(settings).get_tensor_cls(settings.max_l_tensor, CMB_unit="muK", raw_cl=True)[:, 2]
    columns = {
        "unlensed EE C_l [uK^2 sr]": ee,
        "unlensed TE C_l [uK^2 sr]": te,
        "tensor BB C_l for r = 1 [uK^2 sr]": np.pad(bb, (0, _LMAX - settings.max_l_tensor)),
    }
    _write_table("planck2018_polarisation.csv", columns)


def _write_table(name: str, columns: dict[str, np.ndarray]) -> None:
    np.savetxt(
        Path(__file__).with_name(name),
        np.column_stack([np.arange(_LMAX + 1), *columns.values()]),
        fmt=["%d"] + ["%.5e"] * len(columns),
        delimiter=",",
        header=f"Planck 2018 best fit, CAMB {camb.__version__}\nell,{','.join(columns)}",
    )


if __name__ == "__main__":
    _write_fiducial_spectra()
