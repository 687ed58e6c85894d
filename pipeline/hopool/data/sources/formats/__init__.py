"""Decoders of image file formats. Each returns upright pixels with all the bits that the file stores."""
