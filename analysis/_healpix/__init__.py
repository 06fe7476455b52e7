"""HEALPix maps and their headers, in FITS files."""
