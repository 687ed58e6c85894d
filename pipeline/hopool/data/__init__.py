"""Listing, labels, splits and decoding. No Dask."""
