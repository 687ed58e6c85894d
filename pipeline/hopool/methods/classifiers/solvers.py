"""Classifiers from a Gram matrix and targets.

A solver is built once for a penalty, and then fits with any rows held out. A fit is `(dual, bias)`: an image's scores
are its kernel values with the training images, times `dual`, plus `bias`.
"""

__lazy_modules__ = ["sklearn", "sklearn.svm"]

from typing import Protocol

import numpy as np
from scipy import linalg, sparse
from sklearn import config_context
from sklearn.svm import SVC

from hopool.errors import RequestError
from hopool.methods.classifiers.targets import Targets, Task
from hopool.methods.numerics.arrays import Array

type Fit = tuple[Array, Array]

ABSENT_CLASS_SCORE = -1e3


class Solver(Protocol):
    fold_count: int

    def __init__(self, gram: Array, targets: Targets, penalty: float) -> None: ...

    def fit_without(self, held_out: Array) -> Fit:
        """Fit on the rows where the mask `held_out` is false."""


class Ridge:
    """Kernel ridge regression on numbers or on +1 and -1, with an unpenalized intercept.

    With C the inverse of the centred, penalized kernel, leaving out rows R changes the dual C Y by
    C[:, R] C[R, R]^-1 (C Y)[R]. So one factorization serves every fold, and every concept's unknown rows.
    """

    fold_count = 10

    def __init__(self, gram: Array, targets: Targets, penalty: float) -> None:
        self.gram, self.row_weights = gram, targets.get_weights()
        self.has_unknown_targets = not targets.is_regression  # A regression's zeros are numbers.
        self.row_penalties = penalty / self.row_weights
        row_count = len(gram)
        means = gram.mean(axis=0) + self.row_penalties / row_count
        # Centring gives the ones vector the eigenvalue 0. It gets 1 here, and its term of the inverse is removed below.
        centred = gram - means
        centred += (means.mean() + 1 / row_count - means)[:, None]
        centred[np.diag_indices_from(centred)] += self.row_penalties
        factor, failed = linalg.lapack.dpotrf(centred.T, lower=True, overwrite_a=True)
        if failed:
            raise RequestError(f"classifier.penalty = {penalty:g} is too small for these signatures: raise it")
        self.inverse = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
        self.inverse += np.tril(self.inverse, -1).T
        self.inverse -= 1 / row_count
        self.set_targets(targets.dense)

    def set_targets(self, targets: Array) -> None:
        """Use other dense `targets`, which may be fractions, with the same factorization."""
        self.targets, self.dual = targets, self.inverse @ targets

    def fit_without(self, held_out: Array) -> Fit:
        dual, bias = self.dual.copy(), np.empty(self.targets.shape[1])
        unknown_mask = (self.targets == 0) & self.has_unknown_targets
        columns_by_unknown_rows: dict[bytes, list[int]] = {}
        for column, is_unknown in enumerate(unknown_mask.T):
            columns_by_unknown_rows.setdefault(is_unknown.tobytes(), []).append(column)
        for columns in columns_by_unknown_rows.values():
            is_excluded = held_out | unknown_mask[:, columns[0]]
            if is_excluded.all():
                dual[:, columns], bias[columns] = 0, -1
                continue
            excluded_rows, any_row = np.flatnonzero(is_excluded), np.argmin(is_excluded)
            column_dual = dual if len(columns_by_unknown_rows) == 1 else dual[:, columns]
            if len(excluded_rows):
                block = self.inverse.T[excluded_rows]
                column_dual -= block.T @ linalg.solve(
                    block[:, excluded_rows], column_dual[excluded_rows], assume_a="pos"
                )
                column_dual[excluded_rows] = 0
            fitted = self.targets[any_row, columns] - self.row_penalties[any_row] * column_dual[any_row]
            bias[columns] = fitted - self.gram[any_row] @ column_dual
            if column_dual is not dual:
                dual[:, columns] = column_dual
        return dual, bias


class Discriminant(Ridge):
    """Multi-class KDA by spectral regression: ridge on centred class indicators, then the nearest class mean.

    A score is minus half the squared distance to the class's mean, less the term that all classes share.
    """

    def fit_without(self, held_out: Array) -> Fit:
        dual, bias = super().fit_without(held_out)
        members = sparse.csr_matrix((self.targets > 0) & ~held_out[:, None]).T.multiply(self.row_weights).tocsr()
        fitted_sums = members @ (self.targets - self.row_penalties[:, None] * dual)
        mixing, bias = compute_nearest_mean_mapping(fitted_sums, members @ np.ones(len(dual)), bias)
        return dual @ mixing, bias


def compute_nearest_mean_mapping(fitted_sums: Array, class_sizes: Array, bias: Array) -> Fit:
    """Return the matrix and bias that map ridge outputs to KDA's scores, given the outputs' sum over each class."""
    # Halving and shifting maps the targets +1 and -1 to indicators, so a perfect score is about 1/2.
    means = (fitted_sums / np.where(class_sizes > 0, class_sizes, 1)[:, None] + 1) / 2
    # Subtracting a term that all classes share changes no decision. Without it, a weak signal would move every class's
    # score with the largest class's, and rank the other classes' images backwards.
    centre = means[class_sizes > 0].mean(axis=0)
    offsets = (means - centre) @ (bias + 1) / 2 - 0.5 * (means**2).sum(axis=1) + centre @ centre
    return (means - centre).T / 2, np.where(class_sizes > 0, offsets, ABSENT_CLASS_SCORE)


class SupportVectors:
    """One scikit-learn SVM for each class against the rest, with C = 1 / penalty."""

    fold_count = 3

    def __init__(self, gram: Array, targets: Targets, penalty: float) -> None:
        self.gram, self.targets, self.penalty = gram, targets.dense, penalty
        self.row_weights = targets.get_weights()

    def fit_without(self, held_out: Array) -> Fit:
        dual, bias = np.zeros(self.targets.shape), np.zeros(self.targets.shape[1])
        rows, gram = np.arange(len(self.gram)), self.gram
        for column, targets in enumerate(self.targets.T):
            known_rows = np.flatnonzero(~held_out & (targets != 0))
            if len(np.unique(targets[known_rows])) < 2:
                bias[column] = targets[known_rows].max(initial=-1)
                continue
            if not np.array_equal(known_rows, rows):
                rows, gram = known_rows, self.gram[np.ix_(known_rows, known_rows)]
            with config_context(assume_finite=True):  # Checking the matrix for each class takes longer than solving.
                svm = SVC(C=1 / self.penalty, kernel="precomputed").fit(gram, targets[rows], self.row_weights[rows])
            dual[rows[svm.support_], column], bias[column] = svm.dual_coef_[0], svm.intercept_[0]
        return dual, bias


def get_solver_class(kind: str, task: Task) -> type[Solver]:
    """Multi-label KDA fits one centred response for each concept, which is ridge regression."""
    if kind == "svm" and task == "regression":
        raise RequestError("classifier.kind = svm has no meaning for regression: use ridge")
    if kind == "svm":
        return SupportVectors
    return Discriminant if kind == "kda" and task == "multi_class" else Ridge
