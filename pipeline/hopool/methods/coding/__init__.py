"""Coders and aggregators: from descriptors to codes or statistics."""
