import numpy as np
import pytest
import skimage.feature
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

import hopool
from hopool.methods.coding.aggregators import Vlad, Vlag, Vlat, VlatMoments
from hopool.methods.numerics.normalise import apply_signed_power, normalise_vector


def make_mixture(size, length, row_count=300):
    """Return random descriptors, weights, means and variances."""
    rng = np.random.default_rng([size, length])
    x = rng.normal(size=(row_count, length))
    weights = rng.dirichlet(np.full(size, 5))
    means = rng.normal(size=(size, length))
    variances = rng.uniform(0.5, 2, (size, length))
    return [array.astype(np.float32) for array in (x, weights, means, variances)]


@given(st.integers(1, 40), st.integers(1, 40))
def test_fisher_vector_matches_equations_7_and_8(size, length):
    x, weights, means, variances = make_mixture(size, length)
    phi = (x[:, None].astype(float) - means) / np.sqrt(variances)
    posteriors = softmax(np.log(weights) + norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(axis=2), axis=1)
    factor = (posteriors / np.sqrt(weights))[..., None]
    expected = np.concatenate([(factor * phi).mean(axis=0), (factor * (phi**2 - 1) / 2**0.5).mean(axis=0)]).ravel()
    np.testing.assert_allclose(hopool.fisher_vector(x, weights, means, variances, improved=False), expected, atol=1e-4)


def test_fisher_vector_of_a_unit_gaussian():
    actual = hopool.fisher_vector([[1], [3]], weights=[1], means=[[0]], variances=[[1]], improved=False)
    np.testing.assert_allclose(actual, [2, 2.8284], atol=1e-4)


def test_fisher_vector_and_vlad_match_vlfeat(vlfeat):
    x, weights, means, variances = make_mixture(20, 18, row_count=2000)
    expected = vlfeat.encode_fisher_vector(x, weights, means, variances)
    np.testing.assert_allclose(hopool.fisher_vector(x, weights, means, variances), expected, atol=2e-4)
    vlad = normalise_vector(apply_signed_power(Vlad({"words": means})(x), 0.5))
    np.testing.assert_allclose(vlad, vlfeat.encode_vlad(x, means), atol=2e-5)


def test_fisher_vector_matches_scikit_image():
    x, *_ = make_mixture(4, 6)
    mixture = GaussianMixture(4, covariance_type="diag", random_state=0).fit(x)
    # scikit-image prepends the weight terms and negates the variance terms.
    expected = skimage.feature.fisher_vector(x[:50], mixture)[4:] * np.repeat([1, -1], 24)
    actual = hopool.fisher_vector(x[:50], mixture.weights_, mixture.means_, mixture.covariances_, improved=False)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "variances", "message"),
    [
        ([1], [[0]], "variances must be positive; got a minimum of 0"),
        ([-1], [[1]], "weights must be finite, non-negative and not all zero"),
        ([0.5, 0.5], [[1]], r"weights of shape \(1,\); got \(1, 1\) and \(2,\)"),
    ],
)
def test_fisher_vector_rejects_an_invalid_mixture(weights, variances, message):
    with pytest.raises(ValueError, match=message):
        hopool.fisher_vector([[1]], weights, [[0]], variances)


@given(st.integers(1, 20), st.integers(1, 18))
def test_vlad_vlat_and_vlag_match_their_equations(size, length):
    x, _, words, _ = make_mixture(size, length, row_count=60)
    rng = np.random.default_rng(0)
    upper_indices = np.triu_indices(length)
    triangle_length = len(upper_indices[0])
    covariances = rng.random((size, triangle_length), np.float32)
    metric_roots = rng.random((size, length + triangle_length, length + triangle_length), np.float32)
    counts = np.zeros((size, 1))
    first_order = np.zeros((size, length))
    second_order = np.zeros((size, triangle_length))
    for descriptor, word in zip(x, cdist(x, words).argmin(axis=1), strict=True):
        offset = descriptor - words[word]
        counts[word] += 1
        first_order[word] += offset
        second_order[word] += np.outer(offset, offset)[upper_indices]
    eta = np.hstack([first_order, second_order])
    expected_sums = {
        Vlad: first_order,
        Vlat: second_order - counts * covariances,
        VlatMoments: eta,
        Vlag: np.einsum("kij,kj->ki", metric_roots, eta),
    }
    for aggregator_class, sums in expected_sums.items():
        actual = aggregator_class({"words": words, "covariances": covariances, "metric_roots": metric_roots})(x)
        np.testing.assert_allclose(actual, sums.ravel() / len(x), atol=1e-4, rtol=1e-4)
