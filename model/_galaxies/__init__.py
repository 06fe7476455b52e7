"""Angular power spectra of galaxy density and shear."""
