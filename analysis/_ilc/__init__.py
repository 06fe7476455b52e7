"""Internal linear combinations of flat or HEALPix bands."""
