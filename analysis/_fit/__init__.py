"""The commands `fit` and `quadratic`, and `simulate` for a flat map."""
