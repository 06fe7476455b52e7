"""Utilities for all models: argument conversion, compilation, random streams and NumPyro site hints."""
