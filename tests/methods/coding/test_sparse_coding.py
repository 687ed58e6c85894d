import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import sparse_encode

import hopool
from hopool.methods.coding import sparse_coding
from hopool.methods.numerics.normalise import normalise_rows
from samples import load_photograph


def compute_costs(x, codes, atoms, alpha):
    dense_codes = codes.toarray().astype(float)
    return 0.5 * ((x - dense_codes @ atoms) ** 2).sum(axis=1) + alpha * dense_codes.sum(axis=1)


def assert_optimal(x, codes, atoms, alpha):
    """Assert the Karush-Kuhn-Tucker conditions of equation 4."""
    dense_codes = codes.toarray().astype(float)
    gradient = (x - dense_codes @ atoms) @ atoms.T - alpha
    tolerance = 2e-4 * np.linalg.norm(x, axis=1).max() * np.linalg.norm(atoms, axis=1).max()
    assert dense_codes.min() >= 0
    assert gradient.max() <= tolerance
    assert np.abs(gradient[dense_codes > 0]).max(initial=0) <= tolerance


@pytest.fixture(scope="module")
def descriptors():
    return hopool.dense_sift(load_photograph("camera")[100:300, 100:400]).values


@pytest.fixture(scope="module")
def dictionary():
    return hopool.learn_dictionary(hopool.dense_sift(load_photograph("coins")).values, size=200, steps=10)


@given(
    st.integers(1, 150),
    st.integers(1, 40),
    st.sampled_from([0.0, 0.001, 0.05, 0.5]),
    st.sampled_from([1e-3, 1.0, 1e3]),
    st.sampled_from([0.0, 3.0]),
)
def test_sparse_codes_are_optimal(size, length, alpha, scale, coherence):
    rng = np.random.default_rng([size, length])
    atoms = rng.normal(coherence, size=(size, length)).astype(np.float32)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    x = (scale * rng.normal(coherence, size=(30, length))).astype(np.float32)
    codes = hopool.sparse_code(x, atoms, alpha * scale)
    assert codes.has_sorted_indices
    assert_optimal(x, codes, atoms, alpha * scale)


def test_only_rows_that_fail_in_float32_are_retried_in_float64(rng, monkeypatch):
    atoms = normalise_rows(rng.normal(30, size=(300, 60)).astype(np.float32))
    x = rng.normal(2, 0.2, size=(400, 60)).astype(np.float32)
    x[::2] = 0
    retried_row_counts = []
    encode_without_gram = sparse_coding.SparseCoder.encode_without_gram

    def record_retry(coder, rows, scales):
        retried_row_counts.append(len(rows))
        return encode_without_gram(coder, rows, scales)

    monkeypatch.setattr(sparse_coding.SparseCoder, "encode_without_gram", record_retry)
    codes = hopool.sparse_code(x, atoms, 0.001)
    assert 0 < sum(retried_row_counts) <= 200
    assert codes.has_sorted_indices
    assert codes[::2].nnz == 0
    assert_optimal(x, codes, atoms, 0.001)


def test_duplicate_and_zero_atoms_do_not_change_the_cost(descriptors, dictionary):
    x = np.vstack([descriptors[:200], np.zeros((1, 128))])
    redundant = np.vstack([dictionary, dictionary, np.zeros((1, 128))])
    expected = compute_costs(x, hopool.sparse_code(x, dictionary), dictionary, 0.15)
    np.testing.assert_allclose(compute_costs(x, hopool.sparse_code(x, redundant), redundant, 0.15), expected, atol=1e-6)


def test_no_descriptors_give_no_rows(dictionary):
    assert hopool.sparse_code(np.zeros((0, 128)), dictionary).shape == (0, 200)


@pytest.mark.parametrize("alpha", [0.005, 0.15])
def test_costs_match_spams(descriptors, dictionary, alpha):
    spams = pytest.importorskip("spams", reason="requires SPAMS, from the peers dependency group")
    x, atoms = np.asfortranarray(descriptors.T, float), np.asfortranarray(dictionary.T, float)
    reference_codes = spams.lasso(x, D=atoms, lambda1=alpha, pos=True, numThreads=1).T
    expected = compute_costs(descriptors, reference_codes, dictionary, alpha)
    actual = compute_costs(descriptors, hopool.sparse_code(descriptors, dictionary, alpha), dictionary, alpha)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_codes_match_scikit_learn(descriptors, dictionary):
    x, atoms = descriptors[::100].astype(float), dictionary.astype(float)
    expected = sparse_encode(x, atoms, algorithm="lasso_cd", alpha=0.15, positive=True, max_iter=10_000)
    np.testing.assert_allclose(hopool.sparse_code(x, atoms).toarray(), expected, atol=1e-3)


def test_working_sets_give_the_same_codes_as_the_full_gram_matrix(descriptors, dictionary, monkeypatch):
    expected = hopool.sparse_code(descriptors[::10], dictionary).toarray()
    monkeypatch.setattr(sparse_coding, "MAX_FULL_GRAM_SIZE", 10)
    np.testing.assert_allclose(hopool.sparse_code(descriptors[::10], dictionary).toarray(), expected, atol=1e-3)


def test_40000_atoms_use_less_than_200_mb(descriptors):
    atoms = hopool.dense_sift(load_photograph("gravel"), (2,), (12,)).values[:40_000]
    x = descriptors[::40]
    hopool.sparse_code(x[:1], atoms)  # Compile before measuring.
    tracemalloc.start()
    codes = hopool.sparse_code(x, atoms)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 200e6
    assert_optimal(x, codes, atoms, 0.15)


@pytest.mark.parametrize(
    ("x", "alpha", "message"),
    [
        (np.ones((2, 4)), 0.1, "x must have 3 columns; got 4"),
        (np.ones((2, 3)), -1, "alpha must be finite and non-negative; got -1"),
        ([[np.inf] * 3], 0.1, "x contains NaN or infinite values"),
    ],
)
def test_sparse_code_rejects_invalid_arguments(x, alpha, message):
    with pytest.raises(ValueError, match=message):
        hopool.sparse_code(x, np.eye(3), alpha)
