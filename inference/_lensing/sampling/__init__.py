"""Whitened coordinates for sampling the lensing posterior."""
