"""The data-space MAP solver."""
