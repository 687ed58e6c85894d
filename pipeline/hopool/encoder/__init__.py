"""A fitted function from pixels to a signature, which needs no cluster."""
