"""The part of a model that maps signatures to scores."""

from itertools import pairwise

import numpy as np

from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.novelty import compute_novelty, count_prototypes
from hopool.methods.numerics.arrays import Array
from hopool.store.matrix import CachedMatrix, ColumnReader, RowSelection, StoredMatrix, sum_over_blocks

BASIS_BLOCK_VALUES = 2**23
MAX_BASIS_BLOCK_ROWS = 256
MAX_CACHED_BASIS_BYTES = 128 * 2**20


def locate_basis(directory: Location, n_rows: int, n_features: int) -> StoredMatrix:
    block_rows = int(np.clip(BASIS_BLOCK_VALUES // n_features, 1, min(n_rows, MAX_BASIS_BLOCK_ROWS)))
    return StoredMatrix(directory / "basis", n_rows, n_features, block_rows, False)


def locate_prototypes(directory: Location, job: Job, n_classes: int) -> StoredMatrix:
    n_rows = count_prototypes(n_classes)
    return StoredMatrix(directory / "prototypes", n_rows, job.n_features, n_rows, False, "float16")


def sum_by_part(job: Job, matrix: StoredMatrix, left: ColumnReader, right: ColumnReader) -> Array:
    """Return the kernel's sums (n_parts, n_left, n_right), reading columns in the chunks of `matrix`."""
    blocks = (matrix.get_column_blocks(start, stop) for start, stop in pairwise(job.part_edges))
    return np.stack([sum_over_blocks(job.classifier.kernel, left, right, part_blocks) for part_blocks in blocks])


class Predictor:
    """`directory` holds the basis: a row of weights for each class, or a non-linear kernel's training signatures.

    With a `novelty_scale`, it also holds the prototypes that measure novelty.
    """

    def __init__(
        self, job: Job, directory: Location, classes: list[str], head: Head, novelty_scale: float | None = None
    ) -> None:
        self.job, self.classes, self.head, self.novelty_scale = job, classes, head, novelty_scale
        prototypes = locate_prototypes(directory, job, len(classes))
        self.prototypes = CachedMatrix(prototypes, MAX_CACHED_BASIS_BYTES) if novelty_scale else None
        n_basis = len(classes if job.classifier.kernel == "linear" else head.dual)
        self.basis = CachedMatrix(locate_basis(directory, n_basis, job.n_features), MAX_CACHED_BASIS_BYTES)

    @property
    def n_outputs(self) -> int:
        return len(self.classes) + bool(self.prototypes)

    def compute_outputs(self, signatures: Array) -> Array:
        """Return (n_images, n_outputs): the scores and then, if the model has prototypes, the novelty."""
        scores = self.score_signatures(signatures)
        if not self.prototypes:
            return scores
        blocks = self.prototypes.matrix.get_column_blocks()
        products = sum_over_blocks("linear", lambda block: signatures[:, block], self.prototypes.read_columns, blocks)
        return np.column_stack([scores, compute_novelty(products) / self.novelty_scale])

    def read_product_rows(self) -> Array:
        """Return the rows whose products with a signature give the outputs of a linear model."""
        return np.concatenate([matrix.read_columns(slice(None)) for matrix in (self.basis, self.prototypes) if matrix])

    def finish_outputs(self, products: Array) -> Array:
        """Return the outputs for `products` (n_parts, n_images, n_rows) with `read_product_rows()`."""
        basis_products, prototype_products = np.split(products, [len(self.classes)], axis=2)
        scores = self.head.compute_scores("linear", basis_products)
        if not self.prototypes:
            return scores
        return np.column_stack([scores, compute_novelty(prototype_products.sum(axis=0)) / self.novelty_scale])

    def score_signatures(self, signatures: Array) -> Array:
        """Return scores (n_images, n_classes) for signatures (n_images, n_features)."""
        return self._score_columns(lambda columns: signatures[:, columns])

    def score_rows(self, rows: RowSelection) -> Array:
        """Return the scores of stored signatures."""
        if self.basis.fits_in_memory:  # Complete shards are the cheapest to read.
            return np.concatenate([self.score_signatures(block) for block in rows.iter_blocks()])
        return self._score_columns(rows.read_columns)

    def _score_columns(self, read_columns: ColumnReader) -> Array:
        sums = sum_by_part(self.job, self.basis.matrix, read_columns, self.basis.read_columns)
        return self.head.compute_scores(self.job.classifier.kernel, sums)
