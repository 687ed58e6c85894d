"""Listing, reading and decoding of images."""
