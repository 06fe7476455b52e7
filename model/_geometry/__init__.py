"""Pixel grids on the plane and the sphere, their transforms, and linear operators on them."""
