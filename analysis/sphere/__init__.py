"""The command `skymuse sphere`, which samples spectra and maps from HEALPix files, and its figures."""
