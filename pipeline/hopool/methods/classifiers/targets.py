"""What a predictor is trained on, apart from the signatures."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import sparse

from hopool.methods.numerics.arrays import Array

type Task = Literal["multi_class", "multi_label", "regression"]

# Entries of a label matrix. Negative, the most common value, is zero so that the matrix is sparse.
POSITIVE, UNKNOWN = 1, 2


def to_dense_targets(matrix: sparse.csr_matrix) -> Array:
    """Convert a label matrix to int8: 1 for positive, -1 for negative and 0 for unknown. Floats stay as they are."""
    return matrix.toarray() if matrix.dtype.kind == "f" else np.array([-1, 1, 0], np.int8)[matrix.toarray()]


@dataclass(frozen=True)
class Targets:
    task: Task
    values: sparse.csr_matrix  # the label matrix (n_rows, n_classes), or for regression floats (n_rows, 1)
    groups: Array  # (n_rows,); cross-validation keeps the rows of a group in one fold
    weights: Array | None = None  # (n_rows,) positive factors of each row's loss; None means 1

    @classmethod
    def from_dense(cls, task: Task, dense: Array, groups: Array | None = None) -> Self:
        """Build targets from values in the form of `dense`. By default, each row is its own group."""
        values = sparse.csr_matrix(dense if task == "regression" else np.array([UNKNOWN, POSITIVE, 0], np.int8)[dense])
        return cls(task, values, np.arange(len(dense)) if groups is None else groups)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def is_multi_label(self) -> bool:
        return self.task == "multi_label"

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def n_classes(self) -> int:
        return self.values.shape[1]

    @cached_property
    def dense(self) -> Array:
        """(n_rows, n_classes): 1 for positive, -1 for negative and 0 for unknown; or the numbers of a regression."""
        return to_dense_targets(self.values)

    def find_rarest_classes(self) -> Array:
        """Return each row's rarest positive class, or the number of classes if it has none."""
        is_positive = self.dense > 0
        rarest = np.where(is_positive, is_positive.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(is_positive.any(axis=1), rarest, self.n_classes)

    def get_weights(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    def take_rows(self, rows: Array) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, values=self.values[rows], groups=self.groups[rows], weights=weights)
