"""The parameters, field components and CAMB conventions behind `Theory`."""
