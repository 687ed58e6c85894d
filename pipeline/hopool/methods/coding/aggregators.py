"""Aggregators: signatures made of per-word statistics of the descriptors assigned to each word.

An aggregator is constructed from a learnt vocabulary and called on descriptors `x` (n, length). It returns the mean of
its statistics over the descriptors, before any normalisation.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hopool.errors import RequestError
from hopool.methods.coding.coders import HardCoder
from hopool.methods.coding.neighbours import NearestWords
from hopool.methods.coding.posteriors import PosteriorCoder
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.jit import validate_matrix
from hopool.methods.numerics.normalise import apply_signed_power, normalise_vector
from hopool.methods.numerics.products import compute_moments, compute_scatter_matrices

MIN_WEIGHT = 1e-6  # A Gaussian of lower weight would dominate the vector, so its terms are zero, as in VLFeat.


class Fisher:
    """The Fisher vector (first paper, equations 7 and 8): all mean terms, then all variance terms.

    It is fast because posteriors are sparse: a descriptor updates the moments of only a few Gaussians.
    """

    def __init__(self, state: State) -> None:
        weights, self.means, self.variances = state["weights"], state["words"], state["variances"]
        self.coder = PosteriorCoder(weights, self.means, self.variances)
        weight_scales = ((weights >= MIN_WEIGHT) / np.sqrt(np.maximum(weights, MIN_WEIGHT)))[:, None]
        self.mean_scales = weight_scales / np.sqrt(self.variances)
        self.variance_scales = weight_scales / self.variances / np.float32(np.sqrt(2))

    def __call__(self, x: Array) -> Array:
        mass, first_order, second_order = compute_moments(self.coder(x), x, self.means)
        second_order = second_order - mass.astype(np.float32)[:, None] * self.variances
        return np.concatenate([first_order * self.mean_scales, second_order * self.variance_scales]).ravel() / len(x)


class Vlad:
    """VLAD: for each word, the sum of x - word over the descriptors nearest to it."""

    def __init__(self, state: State) -> None:
        self.words = state["words"]
        self.coder = HardCoder(self.words)

    def __call__(self, x: Array) -> Array:
        _, first_order, _ = compute_moments(self.coder(x), x, self.words)
        return first_order.ravel() / len(x)


class VlatMoments:
    """The second paper's VLAT (equation 1): each word's first and second moments, with no covariance subtracted."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.nearest_words = NearestWords(state["words"])

    def __call__(self, x: Array) -> Array:
        moments = compute_scatter_matrices(self.nearest_words.assign_words(x), x, self.state["words"])
        return self.combine_moments(*moments).ravel() / len(x)

    def combine_moments(self, counts: Array, first_order: Array, second_order: Array) -> Array:
        """Return one row of terms for each word, from the results of `compute_scatter_matrices`."""
        return np.hstack([first_order, second_order])


class Vlat(VlatMoments):
    """The first paper's VLAT (equations 9 and 10): each word's second moments minus its covariance."""

    def combine_moments(self, counts: Array, first_order: Array, second_order: Array) -> Array:
        return second_order - counts.astype(np.float32)[:, None] * self.state["covariances"]


class Vlag(VlatMoments):
    """VLAG (second paper, equation 4): each word's moments times the square root of its Gaussian's Fisher metric."""

    def combine_moments(self, counts: Array, first_order: Array, second_order: Array) -> Array:
        moments = super().combine_moments(counts, first_order, second_order)
        return np.matmul(self.state["metric_roots"], moments[:, :, None])


def fisher_vector(
    x: ArrayLike, weights: ArrayLike, means: ArrayLike, variances: ArrayLike, improved: bool = True
) -> NDArray[np.float32]:
    """Compute the Fisher vector of descriptors under a mixture of diagonal Gaussians.

    Parameters
    ----------
    x : array-like of shape (n_descriptors, n_features)
        Local descriptors of one image.
    weights : array-like of shape (n_gaussians,)
        Mixture weights: non-negative, and not all zero.
    means : array-like of shape (n_gaussians, n_features)
        Mean of each Gaussian.
    variances : array-like of shape (n_gaussians, n_features)
        Diagonal of each Gaussian's covariance matrix: positive.
    improved : bool, default True
        Whether to take the signed square root of each value and then scale the vector to unit norm.

    Returns
    -------
    ndarray of shape (2 * n_gaussians * n_features,), float32
        The mean terms of all Gaussians, then their variance terms, with VLFeat's order and signs.
        All zeros if `x` has no rows.

    Raises
    ------
    RequestError
        If the shapes are inconsistent or a value is out of range or not finite.

    Examples
    --------
    >>> fisher_vector([[1], [3]], weights=[1], means=[[0]], variances=[[1]]).round(4)
    array([0.6436, 0.7654], dtype=float32)
    """
    means = validate_matrix(means, "means")
    variances = validate_matrix(variances, "variances")
    weights = np.asarray(weights, np.float32)
    if variances.shape != means.shape or weights.shape != means.shape[:1]:
        raise RequestError(
            f"means of shape {means.shape} require variances of that shape and weights of shape {means.shape[:1]}; "
            f"got {variances.shape} and {weights.shape}"
        )
    if not (variances > 0).all():
        raise RequestError(f"variances must be positive; got a minimum of {variances.min():g}")
    if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise RequestError(f"weights must be finite, non-negative and not all zero; got {weights}")
    x = validate_matrix(x, "x", means.shape[1])
    if len(x) == 0:
        return np.zeros(2 * means.size, np.float32)
    vector = Fisher({"weights": weights, "words": means, "variances": variances})(x)
    return normalise_vector(apply_signed_power(vector, 0.5)) if improved else vector
