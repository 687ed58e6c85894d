from itertools import chain, combinations_with_replacement, groupby, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse
from tensorly.decomposition import tucker
from tensorly.tenalg import multi_mode_dot

from hopool.encoder.pooling import pool_codes
from hopool.job.loading import load_job
from hopool.methods.numerics.normalise import normalise_rows
from hopool.methods.pooling import occurrences
from hopool.methods.pooling.occurrences import pool_product
from hopool.methods.pooling.tensors import compute_hosvd, unpack_symmetric_tensor


def make_random_codes(seed, size, row_count=40, density=0.4):
    return normalise_rows(sparse.random(row_count, size, density, "csr", np.float32, rng=seed).sorted_indices())


def compute_reference_products(factors):
    """Evaluate equations 16 and 50 literally, with one column for each packed entry."""
    runs = [list(run) for _, run in groupby(factors, id)]
    entries = product(*(combinations_with_replacement(range(run[0].shape[1]), len(run)) for run in runs))
    dense = [factor.toarray() if sparse.issparse(factor) else factor for factor in factors]
    columns = []
    for entry in entries:
        indices = chain.from_iterable(entry)
        columns.append(np.prod([factor[:, index] for factor, index in zip(dense, indices, strict=True)], axis=0))
    return np.array(columns, float).T


def make_recipe(**settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return load_job({"fusion.residual": 0, "vocabulary.size": 7} | overrides)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=5), st.sampled_from([None, 1, 3, 16, 17, 35, 100]), st.booleans()
)
def test_pool_product_matches_equations_16_and_50(term, top, use_small_chunks):
    modalities = [
        make_random_codes(0, 6),
        make_random_codes(1, 3, density=0.9),
        make_random_codes(2, 4, density=1).toarray(),
    ]
    factors = [modalities[i] for i in sorted(term)]
    expected = np.sort(compute_reference_products(factors), axis=0)[::-1][:top].mean(axis=0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(occurrences, "MAX_CHUNK_PRODUCTS", 50 if use_small_chunks else 10**6)
        np.testing.assert_allclose(pool_product(factors, top), expected, atol=1e-6)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_dense_signed_products_accumulate_across_blocks(rng, order):
    x = rng.normal(size=(2000, 7)).astype(np.float32)
    np.testing.assert_allclose(
        pool_product([x] * order, None), compute_reference_products([x] * order).mean(axis=0), atol=1e-5
    )


@pytest.mark.parametrize("order", [1, 2, 3])
def test_operators_match_equations_11_to_15(order):
    codes = make_random_codes(0, 7)
    psi = compute_reference_products([codes] * order)
    expected = {
        "average": psi.mean(axis=0),
        "max": psi.max(axis=0),
        "maxexp": 1 - (1 - psi.mean(axis=0)) ** 9,
        "gamma": psi.mean(axis=0) ** 0.3,
        "@n": 1 - (1 - np.sort(psi, axis=0)[-5:].mean(axis=0)) ** 9,
    }
    for name, values in expected.items():
        job = make_recipe(pooling={"order": order, "operator": name, "trials": 9, "gamma": 0.3, "top": 5})
        np.testing.assert_allclose(pool_codes(job, {"main": codes}), values, atol=1e-5)


@given(st.integers(1, 4), st.integers(0, 2), st.booleans())
def test_inner_products_match_the_kernels_of_equations_22_and_40(order, extra_modality_count, is_concatenated):
    names = ["main", "b", "c"][: extra_modality_count + 1]
    job = make_recipe(
        pooling={"order": order, "operator": "average", "triangle": "weighted"},
        modalities={name: {"weight": w, "vocabulary.size": 4} for name, w in zip(names[1:], (0.3, 0.2), strict=False)},
        vocabulary__size=5,
        descriptor__pca=5,
        fusion__balance=False,
        coder__kind="none" if is_concatenated else "sparse",
    )
    a, b = (
        {name: make_random_codes(10 * image + i, 5 - i, row_count=20 + image) for i, name in enumerate(names)}
        for image in (0, 1)
    )
    minor_kernel = sum(job.weights[name] * (a[name] @ b[name].T).toarray() for name in names)
    assert pool_codes(job, a) @ pool_codes(job, b) == pytest.approx((minor_kernel**order).mean(), rel=1e-4)


def test_only_the_weighted_triangle_reproduces_the_kernel():
    a, b = {"main": np.float32([[1, 2]])}, {"main": np.float32([[3, 1]])}
    jobs = [
        make_recipe(coder__kind="none", pooling={"operator": "average", "triangle": kind})
        for kind in ("bare", "weighted")
    ]
    assert [pool_codes(job, a) @ pool_codes(job, b) for job in jobs] == pytest.approx([19, 25])


@pytest.mark.parametrize("balance", [False, True])
def test_residual_terms_match_equations_53_to_55(rng, balance):
    codes, residual = make_random_codes(0, 5), rng.normal(size=(40, 3)).astype(np.float32)
    job = make_recipe(fusion__residual=0.25, fusion__drop=[], fusion__balance=balance, pooling={"top": 4, "trials": 7})
    signed = [compute_reference_products(factors).mean(axis=0) for factors in ([codes, residual], [residual, residual])]
    terms = [1 - (1 - np.sort(compute_reference_products([codes, codes]), axis=0)[-4:].mean(axis=0)) ** 7]
    terms += [np.sign(term) * np.sqrt(np.abs(term)) for term in signed]
    terms = [term / np.linalg.norm(term) if balance else term for term in terms]
    expected = np.concatenate([0.75 * terms[0], np.sqrt(2 * 0.75 * 0.25) * terms[1], 0.25 * terms[2]])
    np.testing.assert_allclose(pool_codes(job, {"main": codes, "residual": residual}), expected, atol=1e-5)


@pytest.mark.parametrize("density", [0.4, 1.0])
def test_second_order_spectral_corrections_match_matrix_functions(density):
    codes = make_random_codes(0, 6, density=density)
    matrix = (codes.T @ codes).toarray().astype(float) / 40
    expected = {
        "power": linalg.fractional_matrix_power(matrix, 0.4),
        "maxexp": np.eye(6) - np.linalg.matrix_power(np.eye(6) - matrix, 8),
        "log": linalg.logm(matrix + 1e-3 * np.eye(6)),
    }
    for name, corrected in expected.items():
        job = make_recipe(
            pooling={"spectral": name, "spectral_gamma": 0.4, "spectral_trials": 8, "operator": "gamma", "gamma": 0.75}
        )
        upper = corrected[np.triu_indices(6)]
        np.testing.assert_allclose(pool_codes(job, {"main": codes}), np.sign(upper) * np.abs(upper) ** 0.75, atol=1e-4)


def test_third_order_spectral_correction_matches_tensorly(rng):
    x = (rng.normal(0.3, size=(200, 8)) * np.linspace(0.1, 0.5, 8)).astype(np.float32)
    tensor = np.einsum("ni,nj,nk->ijk", x, x, x, dtype=float) / 200
    core, factors = tucker(tensor, rank=[8] * 3, n_iter_max=0, init="svd")
    np.testing.assert_allclose(np.abs(compute_hosvd(tensor.astype(np.float32))[0]), np.abs(core), atol=1e-6)
    expected = multi_mode_dot(np.sign(core) * np.abs(core) ** 0.5, factors)
    job = make_recipe(coder__kind="none", pooling={"order": 3, "spectral": "power", "operator": "average"})
    np.testing.assert_allclose(unpack_symmetric_tensor(pool_codes(job, {"main": x}), 8, 3), expected, atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 5, 40])
@pytest.mark.parametrize("spectral", ["power", "saturation"])
def test_spectral_correction_via_the_gram_matrix_matches_eigendecomposition(rng, row_count, spectral):
    x = rng.normal(size=(row_count, 12)).astype(np.float32)
    x[-1] = x[0]
    values, vectors = np.linalg.eigh(x.astype(float).T @ x / row_count)
    values = np.where(values > 1e-9, values, 0)
    expected = (vectors * (np.sqrt(values) if spectral == "power" else values / (values + 0.5))) @ vectors.T
    pooling = {"operator": "average", "spectral": spectral, "spectral_floor": 0.5}
    actual = pool_codes(load_job({"coder.kind": "none", "pooling": pooling}), {"main": x})
    np.testing.assert_allclose(actual, expected[np.triu_indices(12)], atol=1e-4)
