"""The table of fiducial spectra, and the script that computes it."""
