from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopool.methods.pooling.tensors import pack_symmetric_tensor, unpack_symmetric_tensor
from hopool.methods.pooling.third_order import sum_third_order_products


@given(st.integers(1, 6), st.integers(1, 4))
def test_packing_inverts_unpacking(size, order):
    entries = np.arange(len(list(combinations_with_replacement(range(size), order))))
    tensor = unpack_symmetric_tensor(entries, size, order)
    np.testing.assert_array_equal(tensor, tensor.T)
    np.testing.assert_array_equal(pack_symmetric_tensor(tensor), entries)


@pytest.mark.parametrize("size", [1, 5, 16, 23, 37])
def test_third_order_products_match_einsum(rng, size):
    x = rng.normal(size=(400, size)).astype(np.float32)
    weights = rng.random(400, np.float32)
    tensor = np.einsum("n,ni,nj,nk->ijk", weights, x, x, x, dtype=float)
    expected = [tensor[index] for index in combinations_with_replacement(range(size), 3)]
    np.testing.assert_allclose(sum_third_order_products(x, weights), expected, atol=1e-3)
