"""Inputs and figures for the inference of cosmological parameters, and the likelihood for Cobaya."""

__all__: list[str] = []
