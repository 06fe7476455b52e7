"""The study of the bias from non-Gaussian foregrounds, and of its mitigations."""
