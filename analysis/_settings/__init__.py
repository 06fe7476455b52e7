"""The settings of the commands, from which their flags are generated. No module here imports JAX."""
