"""A full-covariance Gaussian for each word's descriptors, and its Fisher metric (second paper, equations 2 to 4)."""

from dataclasses import dataclass

import numpy as np

from hopool.methods.coding.neighbours import NearestWords
from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.methods.numerics.learning import MAX_SPAN_ROWS, Schedule
from hopool.methods.numerics.products import compute_scatter_matrices
from hopool.methods.pooling.tensors import unpack_symmetric_tensor

RELATIVE_RIDGE = 1e-3  # times the mean variance; keeps the metric finite for a word with few descriptors


def compute_fisher_metric(mean: Array, covariance: Array) -> Array:
    """Return the inverse covariance of the statistics (x_i, x_i x_j for i <= j) under a Gaussian, in closed form."""
    precision = np.linalg.inv(covariance)
    natural_mean = precision @ mean
    p, q = np.triu_indices(len(mean))
    factors = np.where(p == q, 0.5, 1.0)
    linear_block = precision * (1 + mean @ natural_mean) + np.outer(natural_mean, natural_mean)
    cross_block = -factors * (precision[:, p] * natural_mean[q] + precision[:, q] * natural_mean[p])
    quadratic_block = precision[p][:, p] * precision[q][:, q] + precision[p][:, q] * precision[q][:, p]
    return np.block([[linear_block, cross_block], [cross_block.T, np.outer(factors, factors) * quadratic_block]])


def compute_matrix_root(matrix: Array) -> Array:
    """Return the symmetric square root of a positive semi-definite matrix."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T


@dataclass(frozen=True)
class WordGaussians:
    """A `Learner` of `means` relative to each word, `covariances` as upper triangles and optional `metric_roots`."""

    with_metric: bool

    def initialize_state(self, state: State, sample: Array) -> State:
        return state

    def plan_steps(self, row_count: int) -> Schedule:
        return [split_range(0, row_count, MAX_SPAN_ROWS)]

    def compute_statistics(self, state: State, batch: Array) -> State:
        assignments = NearestWords(state["words"]).assign_words(batch)
        counts, first_order, second_order = compute_scatter_matrices(assignments, batch, state["words"])
        return {"count": counts, "first_order": first_order, "second_order": second_order}

    def update_state(self, state: State, totals: State, step: int) -> State:
        length = state["words"].shape[1]
        p, q = np.triu_indices(length)
        counts = np.maximum(totals["count"], 1)[:, None]
        means = totals["first_order"] / counts
        covariances = totals["second_order"] / counts - means[:, p] * means[:, q]
        parameters = {"words": state["words"], "means": means, "covariances": covariances}
        if self.with_metric:
            ridge = max(RELATIVE_RIDGE * covariances[:, p == q].mean(), 1e-12) * np.eye(length)
            roots = np.empty((len(means), length + len(p), length + len(p)), np.float32)
            for word, mean in enumerate(means):
                covariance = unpack_symmetric_tensor(covariances[word], length, 2) + ridge
                roots[word] = compute_matrix_root(compute_fisher_metric(mean, covariance))
            parameters["metric_roots"] = roots
        return {name: values.astype(np.float32, copy=False) for name, values in parameters.items()}
