"""The lensing model: its NumPyro program, likelihood and data covariance."""
