"""Tests of whether a map's power can come from its model."""
