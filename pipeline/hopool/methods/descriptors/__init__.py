"""Dense local descriptors and their spatial layout."""
