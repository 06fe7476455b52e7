"""Null tests of a lensing fit, its bias on outside mocks, and its difference from another fit."""

from skymuse.inference._lensing.checks.differences import compare_fits, decorrelate_band
from skymuse.inference._lensing.checks.mocks import mock_bias
from skymuse.inference._lensing.checks.null_tests import NullTests

__all__ = ["NullTests", "compare_fits", "decorrelate_band", "mock_bias"]
