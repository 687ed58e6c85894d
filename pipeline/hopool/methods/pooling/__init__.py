"""Higher-order pooling of codes."""
