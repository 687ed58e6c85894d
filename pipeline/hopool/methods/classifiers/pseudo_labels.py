"""Soft labels for unlabelled rows, by mean-field iteration over the similarities of all rows."""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.optimize import nnls
from scipy.special import softmax

from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.embedding import centre_gram

BALANCING_STEPS = 5


@dataclass(frozen=True)
class Parameters:
    """`benchmarks/few_labels.py tune` compares each value with its neighbours."""

    neighbour_count: int = 5
    diffusion: float = 0.7  # the weight of each further step in the neighbour graph
    graph_weight: float = 0.15  # of the graph's influence, beside ridge regression's
    penalty: float = 0.15  # of an unlabelled row
    label_weight: float = 3.0  # of a labelled row's influence
    temperature: float = 0.4
    step_count: int = 10
    share_shrinkage: float = 2.0


def compute_influences(gram: Array, parameters: Parameters) -> Array:
    """Return the matrix that maps all rows' labels to each row's scores. No row influences itself.

    It adds two predictors: leave-one-out ridge regression, and diffusion over the graph of nearest neighbours.
    """
    centred, identity = centre_gram(gram.astype(np.float32)), np.eye(len(gram), dtype=np.float32)
    inverse = linalg.inv(centred + parameters.penalty * identity, assume_a="pos")
    ridge = inverse / -inverse.diagonal()[:, None]
    graph = _build_neighbour_graph(centred, min(parameters.neighbour_count, len(gram) - 1))
    diffusion = centre_gram(_scale_to_cosines(linalg.inv(identity - parameters.diffusion * graph, assume_a="pos")))
    for matrix, weight in (ridge, 1 - parameters.graph_weight), (diffusion, parameters.graph_weight):
        np.fill_diagonal(matrix, 0)
        matrix *= weight * len(gram) / max(np.abs(matrix).sum(), 1e-30)
    return ridge + diffusion


def _scale_to_cosines(gram: Array) -> Array:
    norms = np.sqrt(np.maximum(gram.diagonal(), 1e-12))
    return gram / norms / norms[:, None]


def _build_neighbour_graph(gram: Array, neighbour_count: int) -> Array:
    """Return the symmetric adjacency matrix, normalized so that its eigenvalues are at most 1."""
    cosines = _scale_to_cosines(gram)
    np.fill_diagonal(cosines, -np.inf)
    neighbours = np.argpartition(cosines, -neighbour_count, axis=1)[:, -neighbour_count:]
    graph = np.zeros_like(cosines)
    np.put_along_axis(graph, neighbours, np.take_along_axis(cosines, neighbours, axis=1).clip(1e-6), axis=1)
    graph += graph.T
    scales = graph.sum(axis=1) ** -0.5
    return graph * scales * scales[:, None]


def estimate_pool(gram: Array, is_labelled: Array, targets: Targets, shrinkage: float) -> tuple[Array, float]:
    """Return each class's share of the unlabelled rows, and how far those are from the labelled ones.

    The shares mix the classes' mean signatures into the unlabelled rows' mean. The distance is the squared
    difference of the means, relative to the variance between classes, with classes weighted equally or as labelled.
    Two standard errors are added, so that few or noisy labelled rows cannot show a small distance.
    """
    strata = np.unique(targets.find_rarest_classes(), return_inverse=True)[1]
    sizes = np.bincount(strata)
    members, pool = np.eye(len(sizes))[strata] / sizes, ~is_labelled / np.count_nonzero(~is_labelled)
    labelled_gram, pool_products = gram[np.ix_(is_labelled, is_labelled)], gram @ pool
    # Products of a row with itself would bias the squared norms of means, so they are left out.
    products = members.T @ labelled_gram @ members
    self_products = (members.T @ labelled_gram.diagonal()) / sizes
    norms = (products.diagonal() - self_products) * sizes / np.maximum(sizes - 1, 1)
    norms[sizes == 1] = norms[sizes > 1].mean() if (sizes > 1).any() else products.diagonal().mean()
    np.fill_diagonal(products, norms)
    pool_norm = (pool @ pool_products - pool**2 @ gram.diagonal()) / np.maximum(1 - pool @ pool, 1e-12)
    pool_products = members.T @ pool_products[is_labelled]
    offsets = products - pool_products - pool_products[:, None] + pool_norm  # of the class means from the pool's
    variance = np.maximum(centre_gram(products).diagonal().mean(), 1e-12)

    values, vectors = np.linalg.eigh(offsets / variance)
    prior, root = np.sqrt(sizes) / np.sqrt(sizes).sum(), np.sqrt(shrinkage)
    design = np.vstack([(vectors * np.sqrt(values.clip(0))).T, root * np.eye(len(sizes)), np.full(len(sizes), 100)])
    shares = nnls(design, np.concatenate([np.zeros(len(sizes)), root * prior, [100]]))[0]
    row_weights = members @ (0.95 * shares + 0.05 * prior)
    class_shares = (row_weights @ (targets.dense > 0)) / np.maximum(row_weights @ (targets.dense != 0), 1e-12)
    residuals = labelled_gram - (labelled_gram @ members)[:, strata]
    residuals -= (members.T @ residuals)[strata]
    standard_error = np.sqrt(2) * residuals[strata[:, None] != strata].std() / len(strata) if len(sizes) > 1 else 0
    mixtures = np.full(len(sizes), 1 / len(sizes)), prior, sizes / sizes.sum()
    distance = min(mix @ offsets @ mix for mix in mixtures) + 2 * standard_error
    return class_shares.clip(1e-4, 1 - 1e-4), float(distance / variance)


def infer_labels(
    influences: Array, labels: Array, scores: Array, shares: Array, is_multi_label: bool, parameters: Parameters
) -> Array:
    """Return probabilities (n_unlabelled, n_classes) whose means are `shares`.

    `influences` has a row for each unlabelled row, and columns for the labelled rows and then the unlabelled ones.
    `labels` holds dense targets, and `scores` the unlabelled rows' scores from the labelled rows alone.
    """

    def compute_sources(probabilities: Array) -> Array:
        """Give each class the same total, or a large class would absorb its neighbours."""
        masses = probabilities.sum(axis=0) + 1
        return (probabilities - probabilities.mean(axis=0)) * (masses.mean() / masses)

    from_labelled, from_unlabelled = np.hsplit(influences, [len(labels)])
    label_scores = from_labelled @ (parameters.label_weight * compute_sources(labels > 0) * (labels != 0))
    axis = 0 if is_multi_label else None
    scores = _standardize_scores(scores, axis) + _standardize_scores(label_scores, axis)
    for _ in range(parameters.step_count):
        logits = _standardize_scores(scores, axis) / parameters.temperature
        if is_multi_label:
            pairs = _balance_classes(np.stack([logits, -logits], axis=2), np.column_stack([shares, 1 - shares]))
            probabilities = pairs[..., 0]
        else:
            probabilities = _balance_classes(logits, shares)
        scores = label_scores + from_unlabelled @ compute_sources(probabilities).astype(np.float32)
    return probabilities


def _standardize_scores(scores: Array, axis: int | None) -> Array:
    centred = scores - scores.mean(axis=0)
    return centred / np.maximum(centred.std(axis=axis), 1e-12)


def _balance_classes(logits: Array, shares: Array) -> Array:
    """Return the softmax over the last axis, after Sinkhorn steps that bring its means over rows towards `shares`."""
    probabilities = softmax(logits, axis=-1) + 1e-12
    for _ in range(BALANCING_STEPS):
        probabilities *= shares / probabilities.mean(axis=0)
        probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities
