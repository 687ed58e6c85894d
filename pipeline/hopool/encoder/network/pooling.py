"""Coder-free pooling of a batch on its device. `hopool.encoder.pooling` is the reference for these results."""

__lazy_modules__ = ["torch"]

from functools import lru_cache

import torch

from hopool.job.recipe import PoolingSettings


def normalise_vectors(values: "torch.Tensor") -> "torch.Tensor":
    """Scale to unit length along the last axis. A vector of zeros stays zero."""
    return torch.nn.functional.normalize(values, dim=-1, eps=1e-30)


def pool_descriptors(descriptors: "torch.Tensor", pooling: PoolingSettings) -> "torch.Tensor":
    """Return (images, signature_length) from float32 `descriptors` of shape (images, n, length)."""
    x = normalise_vectors(descriptors)
    if pooling.order == 1:
        return _apply_operator(x.mean(dim=1), pooling)
    matrices = (
        _saturate_spectrum(x, pooling.spectral_floor) if pooling.spectral == "saturation" else x.mT @ x / x.size(1)
    )
    indices, root_multiplicities = _get_upper_triangle(x.size(2), x.device)
    values = _apply_operator(matrices.flatten(1).index_select(1, indices), pooling)
    return values * root_multiplicities if pooling.triangle == "weighted" else values


def _apply_operator(values: "torch.Tensor", pooling: PoolingSettings) -> "torch.Tensor":
    return values.abs().pow(pooling.gamma).copysign(values) if pooling.operator == "gamma" else values


def _saturate_spectrum(x: "torch.Tensor", floor: float) -> "torch.Tensor":
    """Replace each eigenvalue v of C = X'X / n by v / (v + floor), with no eigendecomposition.

    The result is C (C + floor I)^-1 = X' (XX' + n floor I)^-1 X. The form with the smaller matrix is factorised.
    """
    row_count, length = x.shape[1:]
    gram = x @ x.mT if row_count < length else x.mT @ x
    identity = torch.eye(gram.size(1), device=x.device)
    factor = torch.linalg.cholesky_ex(gram + row_count * floor * identity).L
    half = torch.linalg.solve_triangular(factor, x if row_count < length else identity, upper=False)
    return half.mT @ half if row_count < length else identity - row_count * floor * (half.mT @ half)


@lru_cache(4)
def _get_upper_triangle(size: int, device: "torch.device") -> "tuple[torch.Tensor, torch.Tensor]":
    """Return the flat indices of the entries with row <= column, and the root of each entry's multiplicity."""
    rows, columns = torch.triu_indices(size, size)
    return (rows * size + columns).to(device), torch.where(rows == columns, 1.0, 2**0.5).to(device)
