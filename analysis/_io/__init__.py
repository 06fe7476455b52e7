"""FITS files, their labels and units, and flat images."""
