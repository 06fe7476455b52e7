"""The fast solver for a model of several bands."""
