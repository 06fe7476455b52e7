"""Several frequency bands in one lensing model."""
