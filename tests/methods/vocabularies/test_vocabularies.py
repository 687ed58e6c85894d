from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans as ReferenceKMeans
from sklearn.decomposition import PCA, MiniBatchDictionaryLearning
from sklearn.mixture import GaussianMixture

import hopool
from hopool.methods.coding.coders import LocalLinearCoder, LocalSoftCoder
from hopool.methods.coding.sparse_coding import SparseCoder
from hopool.methods.numerics.learning import run_learners
from hopool.methods.vocabularies.dictionary import LOCALITY_WEIGHT, OnlineDictionary
from hopool.methods.vocabularies.gaussians import WordGaussians, compute_fisher_metric
from hopool.methods.vocabularies.kmeans import KMeans
from hopool.methods.vocabularies.mixture import Mixture
from hopool.methods.vocabularies.pca import PrincipalComponents, project_descriptors
from samples import load_photograph


def compute_mean_cost(x, atoms, alpha):
    codes = hopool.sparse_code(x, atoms, alpha)
    return (0.5 * ((x - codes @ atoms) ** 2).sum() + alpha * codes.sum()) / len(x)


@pytest.fixture(scope="module")
def x():
    return hopool.dense_sift(load_photograph("camera"), (6,), (12,)).values


@pytest.mark.filterwarnings("ignore")
def test_dictionary_cost_matches_scikit_learn(x):
    options = {"alpha": 0.15, "positive_code": True, "fit_algorithm": "cd", "max_iter": 2, "random_state": 0}
    reference = MiniBatchDictionaryLearning(32, **options).fit(x[::2]).components_
    actual = hopool.learn_dictionary(x[::2], 32)
    held_out_costs = [compute_mean_cost(x[1::2], atoms, 0.15) for atoms in (actual, reference)]
    assert held_out_costs[0] < 1.005 * held_out_costs[1]
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(actual, hopool.learn_dictionary(x[::2], 32))
    assert not np.allclose(actual, hopool.learn_dictionary(x[::2], 32, seed=1))


def test_dictionary_step_matches_its_equation(x):
    learner = OnlineDictionary(16, partial(SparseCoder, alpha=0.1), True, 10, 500, 0)
    state = learner.initialize_state({}, x[::50])
    atoms, codes = state["words"], hopool.sparse_code(x, state["words"], 0.1).toarray()
    descent = codes.T @ (x - codes @ atoms)
    updated = (
        atoms
        + 1.9 * (descent - atoms * (descent * atoms).sum(axis=1)[:, None]) / (codes.T @ codes).sum(axis=1)[:, None]
    )
    actual = learner.update_state(state, learner.compute_statistics(state, x), 0)["words"]
    np.testing.assert_allclose(actual, updated / np.linalg.norm(updated, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    "coder", [partial(LocalLinearCoder, neighbours=5), partial(LocalSoftCoder, neighbours=5, sigma=0.2)]
)
def test_local_dictionaries_lower_their_cost_and_have_bounded_norms(x, coder):
    def compute_cost(state):
        words = state["words"]
        codes = coder(words)(x).toarray()
        return ((x - codes @ words) ** 2).sum() + LOCALITY_WEIGHT * (codes * cdist(x, words, "sqeuclidean")).sum()

    local_state = run_learners([KMeans(32, 6, 0), OnlineDictionary(32, coder, False, 30, 4096, 0)], x, 0)
    assert compute_cost(local_state) < compute_cost(run_learners([KMeans(32, 6, 0)], x, 0))
    assert np.linalg.norm(local_state["words"], axis=1).max() < 1.05


def test_repeated_rows_give_no_duplicate_or_unused_words(x):
    sample = np.vstack([x[::4], np.repeat(x[:1], len(x) // 4, axis=0)])
    atoms, words = hopool.learn_dictionary(sample, 64), run_learners([KMeans(64, 30, 0)], sample, 0)["words"]
    assert min(pdist(atoms).min(), pdist(words).min()) > 0.01
    assert hopool.sparse_code(sample, atoms).getnnz(axis=0).min() > 0
    assert len(np.unique(cdist(sample, words).argmin(axis=1))) == 64
    assert all(
        np.isfinite(array).all() for array in run_learners([KMeans(8, 6, 0), Mixture(8, 10)], sample, 0).values()
    )


def test_too_few_distinct_descriptors_are_rejected(x):
    with pytest.raises(ValueError, match="50 words cannot be learnt from 10 distinct"):
        hopool.learn_dictionary(np.tile(x[:10], (9, 1)), 50)


def test_kmeans_inertia_matches_scikit_learn(x):
    words = run_learners([KMeans(32, 30, 0)], x, 0)["words"]
    assert cdist(x, words, "sqeuclidean").min(axis=1).sum() < 1.03 * ReferenceKMeans(32, random_state=0).fit(x).inertia_


def test_mixture_step_matches_scikit_learn(x):
    x = PCA(10, random_state=0).fit_transform(x)
    state = run_learners([KMeans(6, 3, 0), Mixture(6, 2, 1e-9)], x, 0)
    initial = {"weights_init": state["weights"] / state["weights"].sum(dtype=float), "means_init": state["words"]}
    reference = GaussianMixture(
        6, covariance_type="diag", max_iter=1, reg_covar=0, precisions_init=1 / state["variances"], **initial
    )
    with pytest.warns(UserWarning, match="converge"):
        reference.fit(x.astype(float))
    actual = Mixture(6, 1).update_state(state, Mixture(6, 1).compute_statistics(state, x), 0)
    for name, expected in {
        "weights": reference.weights_,
        "words": reference.means_,
        "variances": reference.covariances_,
    }.items():
        np.testing.assert_allclose(actual[name], expected, rtol=2e-3, atol=1e-5)


def test_variances_are_accurate_far_from_the_origin():
    state = run_learners([KMeans(2, 3, 0), Mixture(2, 5, variance_floor=0.1)], np.float32([[9999], [0]] * 50), 0)
    np.testing.assert_allclose(state["variances"], 0.1)
    np.testing.assert_allclose(np.sort(state["words"].ravel()), [0, 9999])


@pytest.mark.parametrize("whiten", [False, True])
def test_pca_matches_scikit_learn(x, whiten):
    expected = PCA(12, whiten=whiten, svd_solver="full").fit_transform(x.astype(float)) / np.sqrt(12 if whiten else 1)
    np.testing.assert_allclose(
        project_descriptors(x, run_learners([PrincipalComponents(12, whiten)], x, 0)), expected, atol=5e-4
    )


def test_word_gaussians_match_equations_2_and_3(rng):
    x = rng.normal(size=(40_000, 4)).astype(np.float32)
    state = run_learners([KMeans(3, 2, 0), WordGaussians(with_metric=True)], x, 0)
    nearest = cdist(x, state["words"]).argmin(axis=1)
    for k, word in enumerate(state["words"]):
        offsets = x[nearest == k] - word
        np.testing.assert_allclose(state["means"][k], offsets.mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(state["covariances"][k], np.cov(offsets.T, bias=True)[np.triu_indices(4)], atol=1e-4)
        metric, root = (
            compute_fisher_metric(offsets.mean(axis=0), np.cov(offsets.T, bias=True)),
            state["metric_roots"][k],
        )
        np.testing.assert_allclose(root @ root, metric, atol=0.02 * metric.max())
        np.testing.assert_allclose(root, root.T, atol=1e-5)


def test_fisher_metric_is_the_inverse_covariance_of_the_statistics(rng):
    """Gauss-Hermite quadrature is exact for these fourth moments."""
    mean, mixing = rng.normal(size=3), rng.normal(size=(3, 3)) + 2 * np.eye(3)
    nodes, weights = np.polynomial.hermite_e.hermegauss(4)
    grid = np.array(list(np.ndindex(4, 4, 4)))
    points = mean + nodes[grid] @ mixing
    p, q = np.triu_indices(3)
    statistics = np.hstack([points, points[:, p] * points[:, q]])
    covariance = np.cov(statistics.T, aweights=weights[grid].prod(axis=1), bias=True)
    np.testing.assert_allclose(compute_fisher_metric(mean, mixing.T @ mixing) @ covariance, np.eye(9), atol=1e-8)
