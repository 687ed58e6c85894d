"""Array utilities, Numba compilation and the driver of all learners."""
