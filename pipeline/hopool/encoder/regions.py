"""Pool the signatures of a sample's regions into the sample's signature."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np

from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.normalise import normalise_vector


class RegionPool:
    """The element-wise maximum of tiles' signatures, or the sum of signatures. Pools of sections can be added too.

    The maximum keeps what occurs in one tile, which a mean over many tiles dilutes.
    """

    def __init__(self, job: Job, signatures: Iterable[Array] = ()) -> None:
        self.job = job
        self.values = np.zeros(job.full_length, np.float32)
        self._is_empty = True
        for signature in signatures:
            self.add_signature(signature)

    def add_signature(self, signature: Array) -> None:
        """A blank region, whose signature is zero, is ignored."""
        if signature.any():
            takes_maximum = self.job.image.tile_size and self.job.image.tile_pooling == "max" and not self._is_empty
            (np.maximum if takes_maximum else np.add)(self.values, signature, out=self.values)
            self._is_empty = False

    def compute_signature(self) -> Array:
        """Return a unit vector whose parts have equal norms, as an image's signature is."""
        lengths = [recipe.signature_length for recipe in self.job.parts.values()]
        edges = pairwise(accumulate(lengths, initial=0))
        return np.concatenate([normalise_vector(self.values[a:b], len(lengths) ** -0.5) for a, b in edges])
