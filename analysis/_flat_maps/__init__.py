"""Flat temperature maps, with their masks, weights and splits on the same pixels."""
