"""Atomic writes, versioned file formats, checkpoints and ArviZ trees."""
