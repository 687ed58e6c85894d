"""Analysis of a collection as a whole. Near-duplicates: sketches, then links, then clusters."""
