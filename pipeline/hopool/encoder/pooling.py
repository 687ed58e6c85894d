"""Pool the codes of a recipe's modalities into its signature: tensor product, spectral correction, then operator."""

from collections import Counter
from functools import partial, reduce
from math import sqrt

import numpy as np
from scipy import sparse

from hopool.job.recipe import PoolingSettings, Recipe
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.normalise import apply_maxexp, apply_signed_power, normalise_vector
from hopool.methods.pooling.occurrences import Factor, pool_product
from hopool.methods.pooling.tensors import compute_root_multiplicities, correct_spectrum, correct_spectrum_via_gram


def apply_pooling_operator(values: Array, pooling: PoolingSettings, is_signed_term: bool = False) -> Array:
    """Apply the element-wise stage of `pooling.operator`. A signed term is not a probability, so it uses Gamma."""
    if pooling.operator == "average" or (pooling.operator == "max" and not is_signed_term):
        return values
    if pooling.operator == "gamma" or is_signed_term:
        return apply_signed_power(values, pooling.gamma)
    return apply_maxexp(values, pooling.trials)


def _apply_spectral_operator(pooling: PoolingSettings, values: Array) -> Array:
    if pooling.spectral == "log":
        return np.log(values + np.float32(pooling.spectral_floor))
    if pooling.spectral == "saturation":
        return values / (np.abs(values) + np.float32(pooling.spectral_floor))
    if pooling.spectral == "power":
        return apply_signed_power(values, pooling.spectral_gamma)
    return apply_maxexp(values, pooling.spectral_trials)


def _compute_triangle_weights(factors: list[Factor]) -> Array:
    """Return the weights under which packed tensors have the same inner products as full tensors."""
    sizes = {id(factor): factor.shape[1] for factor in factors}
    orders = Counter(map(id, factors))
    return reduce(np.kron, [compute_root_multiplicities(sizes[key], order) for key, order in orders.items()])


def _pool_term(factors: list[Factor], pooling: PoolingSettings, is_signed_term: bool) -> Array:
    """Return the pooled and corrected tensor product of `factors`, packed."""
    top = None if is_signed_term else {"max": 1, "at_n": pooling.top}.get(pooling.operator)
    row_count, size = factors[0].shape
    correction = partial(_apply_spectral_operator, pooling)
    if pooling.spectral == "none":
        values = pool_product(factors, top)
    elif len(factors) == 2 and row_count < size and pooling.spectral != "log" and isinstance(factors[0], np.ndarray):
        values = correct_spectrum_via_gram(factors[0], correction)
    else:
        values = correct_spectrum(pool_product(factors, top), size, len(factors), correction)
    values = apply_pooling_operator(values, pooling, is_signed_term)
    return values * _compute_triangle_weights(factors) if pooling.triangle == "weighted" else values


def _concatenate_codes(codes: dict[str, Factor], weights: dict[str, float]) -> Factor:
    """Concatenate the modalities' codes, each multiplied by the square root of its weight (equation 56)."""
    if len(codes) == 1:
        return codes["main"]
    weighted = [codes[name] * np.float32(np.sqrt(weight)) for name, weight in weights.items()]
    if all(map(sparse.issparse, weighted)):
        return sparse.hstack(weighted, format="csr").sorted_indices()
    return np.hstack([factor if isinstance(factor, np.ndarray) else factor.toarray() for factor in weighted])


def pool_codes(recipe: Recipe, codes: dict[str, Factor]) -> Array:
    """Return the concatenated terms of equation 51, given the codes (descriptors, size) of each modality."""
    if recipe.is_concatenated:
        factors = [_concatenate_codes(codes, recipe.weights)] * recipe.pooling.order
        return _pool_term(factors, recipe.pooling, is_signed_term=False)
    terms = recipe.terms
    pooled_terms = []
    for term in terms:
        values = _pool_term([codes[name] for name in term], recipe.pooling, recipe.is_signed(term))
        weight = sqrt(recipe.term_weight(term))
        if recipe.fusion.balance and len(terms) > 1:
            pooled_terms.append(normalise_vector(values, weight, out=values))
        else:
            pooled_terms.append(values * weight)
    return pooled_terms[0] if len(pooled_terms) == 1 else np.concatenate(pooled_terms)
