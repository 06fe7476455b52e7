"""Inference that is specific to `LensingModel`."""
