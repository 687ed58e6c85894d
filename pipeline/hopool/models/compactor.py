"""The projection and quantization that turn full signatures into stored ones."""

import numpy as np

from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.precision import dequantize, quantize
from hopool.store.matrix import CachedMatrix, StoredMatrix, sum_over_blocks

BATCH_BYTES = 64 * 2**20
MAX_CACHED_PROJECTION_BYTES = 512 * 2**20
PROJECTION_BLOCK_ROWS = 1024


class Compactor:
    """`directory` holds the projection, if the job has one."""

    def __init__(self, job: Job, directory: Location) -> None:
        size = job.signatures.projection
        self.precision = job.signatures.precision
        self.batch_rows = max(1, BATCH_BYTES // (4 * job.full_length))
        self.matrix = StoredMatrix(
            directory / "projection", size, job.full_length, min(size, PROJECTION_BLOCK_ROWS), False, "int8"
        )
        self._projection = CachedMatrix(self.matrix, MAX_CACHED_PROJECTION_BYTES) if size else None

    def compact_signatures(self, signatures: Array) -> Array:
        """Map (n_images, full_length) to float32 (n_images, n_features), with the values that a store would hold."""
        if self._projection:
            full, blocks = signatures, self.matrix.get_column_blocks()
            signatures = sum_over_blocks("linear", lambda block: full[:, block], self._projection.read_columns, blocks)
        return dequantize(quantize(signatures.astype(np.float32, copy=False), self.precision))
