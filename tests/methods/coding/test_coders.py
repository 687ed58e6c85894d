import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import norm

from hopool.methods.coding.coders import HardCoder, LocalLinearCoder, LocalSoftCoder, SoftCoder
from hopool.methods.coding.posteriors import PosteriorCoder


def compute_reconstruction_error(weights, descriptor, words):
    return ((descriptor - weights @ words) ** 2).sum()


@given(st.integers(1, 70), st.integers(1, 20), st.integers(1, 30))
def test_hard_and_soft_assignments_match_their_equations(size, length, neighbour_count):
    rng = np.random.default_rng([size, length])
    neighbour_count = min(neighbour_count, size)
    x, words = rng.random((20, length), np.float32), rng.random((size, length), np.float32)
    distances = cdist(x, words, "sqeuclidean")
    logits = -distances / (2 * 0.3**2)
    np.testing.assert_array_equal(HardCoder(words)(x).toarray(), distances == distances.min(axis=1, keepdims=True))
    np.testing.assert_allclose(SoftCoder(words, 0.3)(x).toarray(), softmax(logits, axis=1), atol=2e-5)
    is_neighbour = distances.argsort(axis=1).argsort(axis=1) < neighbour_count
    expected = softmax(np.where(is_neighbour, logits, -np.inf), axis=1)
    np.testing.assert_allclose(LocalSoftCoder(words, neighbour_count, 0.3)(x).toarray(), expected, atol=2e-5)


@given(st.integers(1, 20), st.integers(1, 12))
def test_llc_matches_equation_5(neighbour_count, length):
    rng = np.random.default_rng([neighbour_count, length])
    x, words = rng.random((3, length), np.float32), rng.random((30, length), np.float32)
    for descriptor, code in zip(x, LocalLinearCoder(words, neighbour_count)(x).toarray(), strict=True):
        neighbours = np.linalg.norm(words - descriptor, axis=1).argsort()[:neighbour_count]
        optimum = minimize(
            compute_reconstruction_error,
            np.full(neighbour_count, 1 / neighbour_count),
            args=(descriptor, words[neighbours]),
            bounds=[(0, 1)] * neighbour_count,
            constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
            tol=1e-12,
        )
        assert code.min() >= 0
        assert code[neighbours].sum() == pytest.approx(1, abs=1e-5)
        error = compute_reconstruction_error(code[neighbours], descriptor, words[neighbours])
        assert error == pytest.approx(optimum.fun, abs=1e-5)


def test_posteriors_of_narrow_gaussians_are_accurate(rng):
    weights = np.array([0.8, 0.1, 0.1])
    means = np.array([[0, 0, 0], [3, 3, 3], [3, 3, 3.001]], np.float32)
    variances = np.array([[1], [1e-6], [1e-6]], np.float32).repeat(3, axis=1)
    x = (means[rng.integers(3, size=300)] + rng.normal(0, 1e-3, (300, 3))).astype(np.float32)
    logits = np.log(weights) + norm.logpdf(x[:, None].astype(float), means, np.sqrt(variances)).sum(axis=2)
    actual = PosteriorCoder(weights, means, variances)(x).toarray()
    np.testing.assert_allclose(actual, softmax(logits, axis=1), atol=1e-3)
