"""The command `patches`, for HEALPix and cylindrical maps."""
