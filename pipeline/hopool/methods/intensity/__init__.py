"""Pixel values: repair of no-data and hot pixels, and the range that is mapped to [0, 1]."""
