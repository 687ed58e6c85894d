"""Zarr stores, output directories, locks and exported tables."""
