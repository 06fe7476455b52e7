"""One observed band: its beam, filters, noise and mask."""
