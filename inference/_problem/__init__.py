"""Any NumPyro model and its data, as pure functions of a flat parameter vector."""
