"""Numerical methods on arrays. No module in this package uses a path, Dask or Zarr."""
