"""The lensing model's observation on the whole sphere: its pixels, noise, density and simulations."""
