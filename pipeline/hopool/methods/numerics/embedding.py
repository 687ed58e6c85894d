"""Coordinates and clusters of rows that are given by their Gram matrix."""

__lazy_modules__ = ["sklearn.cluster", "sklearn.utils.extmath"]

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd

from hopool.methods.numerics.arrays import Array


def centre_gram(gram: Array) -> Array:
    means = gram.mean(axis=0)
    return gram - means - (means - means.mean())[:, None]


def embed_rows(gram: Array, size: int, seed: int) -> Array:
    """Return each row's first `size` principal coordinates, at unit length."""
    centred = centre_gram(gram.astype(np.float32))
    vectors, values, _ = randomized_svd(centred, min(size, len(gram)), n_iter=3, random_state=seed % 2**32)
    coordinates = vectors * np.sqrt(values)
    return coordinates / np.maximum(np.linalg.norm(coordinates, axis=1, keepdims=True), 1e-12)


def cluster_rows(coordinates: Array, count: int, seed: int) -> Array:
    """Return each row's k-means cluster. Some of the `count` clusters are empty if few rows are distinct."""
    if count >= len(coordinates):
        return np.arange(len(coordinates))
    with warnings.catch_warnings(action="ignore"):
        return KMeans(count, max_iter=30, random_state=seed % 2**32).fit_predict(coordinates)
