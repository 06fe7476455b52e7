"""The resampling of CAR and CEA maps onto equal-area grids."""
