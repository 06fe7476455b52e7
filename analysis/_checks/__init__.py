"""The `check` and `compare` commands."""
