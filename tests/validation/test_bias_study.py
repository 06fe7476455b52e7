"""Run the default study, and test case IV on foregrounds that differ from those of its simulations."""

import pandas as pd
import pytest
import tomli_w
from checkpoints import VALIDATION_DIRECTORY, compute_source_hash
from commands import run_expecting_success
from manual import read_commands

pytestmark = pytest.mark.validation


def run_study(name, **settings):
    """Run the manual's first study command with `settings`, and return its bias and PTE tables."""
    output_directory = VALIDATION_DIRECTORY / f"study-{compute_source_hash()[:16]}" / name
    output_directory.mkdir(parents=True, exist_ok=True)
    config_path = output_directory / "study.toml"
    config_path.write_text(tomli_w.dumps(settings))
    command = read_commands("docs/study.md")[0]
    print(f"\n{name}\n{run_expecting_success(*command, config_path, '--out', output_directory)}")
    return pd.read_csv(output_directory / "bias.csv"), pd.read_csv(output_directory / "ptes.csv")


def test_default_study_measures_bias():
    biases, ptes = run_study("default")
    unmitigated = biases[(biases.cure == "none") & (biases.foregrounds == "non-Gaussian")]
    assert unmitigated.lmax.tolist() == [3000, 3500, 4000]
    assert (unmitigated.paired_bias_error < 0.15).all()
    hardened = biases[(biases.cure == "hardening") & (biases.foregrounds == "non-Gaussian")].iloc[0]
    assert abs(hardened.paired_shift) < 0.25 + 2 * hardened.paired_shift_error
    gaussian = biases[biases.case == "III"].iloc[0]
    assert abs(gaussian.bias) < 3 * gaussian.bias_error
    gaussian_pte_percent = ptes[ptes.case == "III"].iloc[0, 4:].str.split("%").str[0].astype(float)
    assert gaussian_pte_percent.min() > 0.1


@pytest.mark.parametrize(("tsz_amplitude", "source_counts"), [(1.3, 0.7), (0.7, 1.3)])
def test_non_gaussian_simulations_remove_bias_of_rescaled_foregrounds(tsz_amplitude, source_counts):
    biases, _ = run_study(
        f"tsz-{tsz_amplitude}-counts-{source_counts}",
        lmax=[3000],
        cures=["simulated"],
        stand_in={"tsz_amplitude": tsz_amplitude, "source_counts": source_counts},
        seed=1,
    )
    mitigated = biases[biases.case == "IV"].iloc[0]
    low_lmax = biases[biases.case == "II"].iloc[0]
    assert abs(mitigated.paired_shift) < 0.2 + 2 * mitigated.paired_shift_error
    assert mitigated.lensing_error < low_lmax.lensing_error
