"""The lensing model's Gaussian structure: forecasts and gap filling."""
