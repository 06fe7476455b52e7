"""What is assumed: grids, spectra, lensing, instruments and the NumPyro models."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported on first use, so `_defaults` loads without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
