"""The Gaussian components of the sky: their spectra, bins and latent fields."""
