"""Minimise 1/2 c'Gc - c'(b - alpha) over c >= 0 exactly, for many right-hand sides b.

In sparse coding, G is the Gram matrix of the atoms and b holds a descriptor's correlations with them. "Gradient" below
means the negative gradient b - alpha - Gc, which is positive for an atom that would lower the cost.

This active-set method maintains the inverse of the active atoms' Gram matrix. It is fast for three reasons:

- Warm start: each problem starts from the previous problem's active set and inverse. Adjacent patches share most atoms.
- Candidates: one scan of the dictionary selects 16 candidates, the best in each SIMD lane. Atoms are then added and
  removed while only those 16 gradients are updated, each in a few vector operations.
- float32: the final scan verifies the optimality conditions from G itself, so rounding errors in the inverse are
  detected. The caller solves a problem that fails verification again in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, round_up
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel
from hopool.methods.numerics.simd import LANES, load, store

UNROLLED_LANES = 4 * LANES
UNUSED = np.iinfo(np.int32).max
FAILED = -1  # returned in place of an atom count
# A gradient below this fraction of the problem's scale counts as zero. The error of the cost is about its square.
TOLERANCES = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-9}


class ActiveSet(NamedTuple):
    """The solver's workspace. Beyond the `count` active atoms, `atoms` is UNUSED and `weights` and `inverse` are 0."""

    atoms: Array  # (capacity,) indices into the dictionary
    weights: Array  # (capacity,) the non-zero entries of c
    inverse: Array  # (capacity, capacity) inverse of the active atoms' Gram matrix
    cross_gram: Array  # (capacity, LANES) Gram entries between active atoms and candidates
    direction: Array  # (capacity,) decrease of each active weight per unit of the entering atom's weight
    gradient: Array  # (width,)


@compile_inline
def clear_active_set(state: ActiveSet, count: int) -> int:
    """Remove the first `count` atoms, and return the new count, 0."""
    for start in range(0, count, LANES):
        store(state.atoms, start, simd.full(state.atoms, UNUSED, LANES))
        store(state.weights, start, simd.full(state.weights, 0, LANES))
        for i in range(count):
            store(state.inverse, (i, start), simd.full(state.weights, 0, LANES))
    return 0


@compile_inline
def update_inverse(state: ActiveSet, count: int, factor: float) -> None:
    """Apply the rank-one update inverse += factor * outer(direction, direction)."""
    for start in range(0, count, LANES):
        scaled = load(state.direction, start, LANES) * factor
        for i in range(count):
            store(state.inverse, (i, start), load(state.inverse, (i, start), LANES) + scaled * state.direction[i])


@compile_inline
def add_atom(state: ActiveSet, count: int, atom: int, weight: float, gram_entries: Any, curvature: float) -> int:
    """Append `atom`, whose Schur complement is `curvature`, and return the new count."""
    state.atoms[count] = atom
    state.weights[count] = weight
    state.direction[count] = -1
    store(state.cross_gram, (count, 0), gram_entries)
    update_inverse(state, count + 1, np.float32(1) / curvature)
    return count + 1


@compile_inline
def remove_atom(state: ActiveSet, count: int, index: int) -> int:
    """Remove the active atom at `index`, reoptimise the other weights, and return the new count."""
    pivot = state.inverse[index, index]
    step = state.weights[index] / pivot
    for start in range(0, count, LANES):
        inverse_row = load(state.inverse, (index, start), LANES)
        store(state.direction, start, inverse_row)
        store(state.weights, start, load(state.weights, start, LANES) - inverse_row * step)
    update_inverse(state, count, np.float32(-1) / pivot)
    # Move the last atom to `index`, so that the active set stays contiguous.
    last = count - 1
    for i in range(count):
        state.inverse[i, index] = state.inverse[i, last]
        state.inverse[i, last] = 0
    for start in range(0, count, LANES):
        store(state.inverse, (index, start), load(state.inverse, (last, start), LANES))
        store(state.inverse, (last, start), simd.full(state.weights, 0, LANES))
    store(state.cross_gram, (index, 0), load(state.cross_gram, (last, 0), LANES))
    state.atoms[index], state.weights[index] = state.atoms[last], state.weights[last]
    state.atoms[last], state.weights[last] = UNUSED, 0
    return last


@compile_inline
def solve_active_set(state: ActiveSet, count: int, correlations: Array, row: int, alpha: float) -> int:
    """Solve on the previous active set, removing the most negative weight until none is negative. Return the count."""
    for start in range(0, count, LANES):
        weights = simd.full(state.weights, 0, LANES)
        for i in range(count):
            weights += load(state.inverse, (i, start), LANES) * (correlations[row, state.atoms[i]] - alpha)
        store(state.weights, start, weights)
    while True:
        min_weight, min_index = np.float32(0), -1
        for start in range(0, count, LANES):
            weights = load(state.weights, start, LANES)
            vector_min = simd.reduce_min(weights)
            if vector_min < min_weight:
                min_weight, min_index = vector_min, start + simd.find_first_true(weights == vector_min)
        if not 0 <= min_index < count:
            return count
        count = remove_atom(state, count, min_index)


@compile_inline
def compute_gradient(state: ActiveSet, count: int, gram: Array, correlations: Array, row: int, alpha: float) -> Any:
    """Write the gradient, with -inf for active atoms. Return their mean absolute gradient, which is rounding error."""
    width = len(state.gradient)
    unrolled_width = width - width % UNROLLED_LANES
    for start in range(0, unrolled_width, UNROLLED_LANES):
        unrolled = load(correlations, (row, start), UNROLLED_LANES) - alpha
        for i in range(count):
            unrolled -= load(gram, (state.atoms[i], start), UNROLLED_LANES) * state.weights[i]
        store(state.gradient, start, unrolled)
    for start in range(unrolled_width, width, LANES):
        remainder = load(correlations, (row, start), LANES) - alpha
        for i in range(count):
            remainder -= load(gram, (state.atoms[i], start), LANES) * state.weights[i]
        store(state.gradient, start, remainder)
    error = np.float32(0)
    for i in range(count):
        atom = np.uint32(state.atoms[i])
        error += abs(state.gradient[atom])  # A sum propagates NaN; a maximum does not.
        state.gradient[atom] = -np.inf
    return error / max(count, 1)


@compile_inline
def select_candidates(gradient: Array) -> tuple:
    """Return two vectors: the maximum gradient in each lane, and the atom that has it."""
    maxima = load(gradient, 0, LANES)
    starts = simd.arange(LANES) * 0
    for start in range(LANES, len(gradient), LANES):
        values = load(gradient, start, LANES)
        starts = simd.where(maxima >= values, starts, start)
        maxima = simd.maximum(maxima, values)
    return maxima, starts + simd.arange(LANES)


@compile_inline
def compute_direction(state: ActiveSet, count: int, lane: int) -> tuple:
    """Write `direction` for the candidate in `lane`. Return the maximum feasible step and the index that blocks it."""
    max_step, blocking_index = np.inf, -1
    for start in range(0, count + 1, LANES):
        direction = simd.full(state.weights, 0, LANES)
        for i in range(count):
            direction += load(state.inverse, (i, start), LANES) * state.cross_gram[i, lane]
        store(state.direction, start, direction)
        steps_to_zero = simd.where(direction > 0, load(state.weights, start, LANES) / direction, np.inf)
        vector_min = simd.reduce_min(steps_to_zero)
        if vector_min < max_step:
            max_step, blocking_index = vector_min, start + simd.find_first_true(steps_to_zero == vector_min)
    return max_step, blocking_index


@compile_inline
def compute_schur_complement(state: ActiveSet, count: int, gram_entries: Any) -> Any:
    """Return the candidates' inner products with the entering atom's component orthogonal to the active atoms."""
    for i in range(count):
        gram_entries -= load(state.cross_gram, (i, 0), LANES) * state.direction[i]
    return gram_entries


@compile_inline
def step_weights(state: ActiveSet, count: int, step: float) -> None:
    """weights = max(weights - step * direction, 0)"""
    for start in range(0, count, LANES):
        weights = load(state.weights, start, LANES) - load(state.direction, start, LANES) * step
        store(state.weights, start, simd.maximum(weights, 0))


@compile_inline
def add_candidates(state: ActiveSet, count: int, gram: Array, gradient: Any, candidates: Any, tolerance: float) -> int:
    """Add candidates in order of gradient until none lowers the cost. Return the new count, or FAILED."""
    for i in range(count):
        store(state.cross_gram, (i, 0), simd.gather(gram, (state.atoms[i], 0), candidates))
    for _ in range(LANES):
        max_gradient = simd.reduce_max(gradient)
        lane = simd.find_first_true(gradient == max_gradient)
        if not (max_gradient > tolerance and lane < LANES):
            break
        atom = simd.extract_lane(candidates, lane)
        gram_entries = simd.gather(gram, (atom, 0), candidates)
        weight = np.float32(0)
        # Increase the atom's weight to its optimum, removing each active atom whose weight reaches zero first.
        while True:
            max_step, blocking_index = compute_direction(state, count, lane)
            schur_complement = compute_schur_complement(state, count, gram_entries)
            curvature = simd.extract_lane(schur_complement, lane)
            slope = simd.extract_lane(gradient, lane)
            is_feasible = curvature > 0 and slope <= curvature * max_step
            step = slope / curvature if is_feasible else max_step
            step_weights(state, count, step)
            gradient -= schur_complement * step
            weight += step
            if is_feasible:
                break
            if not 0 <= blocking_index < count:
                return FAILED
            count = remove_atom(state, count, blocking_index)
        if count + 1 == len(state.atoms):
            return FAILED
        count = add_atom(state, count, atom, weight, gram_entries, curvature)
        gradient = simd.where(simd.arange(LANES) == lane, simd.full(gram, -np.inf, LANES), gradient)
    return count


@compile_inline
def solve_row(
    state: ActiveSet, count: int, gram: Array, correlations: Array, row: int, alpha: float, tolerance: float
) -> int:
    """Return the number of active atoms at the optimum, or FAILED if optimality could not be verified."""
    count = solve_active_set(state, count, correlations, row, alpha)
    for _ in range(4 * len(state.atoms)):
        rounding_error = compute_gradient(state, count, gram, correlations, row, alpha)
        if not rounding_error <= tolerance:
            break
        gradient, candidates = select_candidates(state.gradient)
        if simd.count_true(gradient > tolerance) == 0:
            return count
        count = add_candidates(state, count, gram, gradient, candidates, tolerance)
        if count < 0:
            break
    return FAILED


@compile_inline
def write_sorted_code(state: ActiveSet, count: int, atoms: Array, weights: Array, offset: int) -> None:
    """Write the active set at `offset`, sorted by atom. An atom's rank is the number of smaller ones."""
    for i in range(count):
        index = offset
        for start in range(0, count, LANES):
            index += simd.count_true(load(state.atoms, start, LANES) < state.atoms[i])
        atoms[index], weights[index] = state.atoms[i], state.weights[i]


@compile_kernel
def solve_rows(
    state: ActiveSet,
    grams: Array,
    correlations: Array,
    alpha: float,
    tolerances: Array,
    use_warm_start: bool,
    counts: Array,
    atoms: Array,
    weights: Array,
) -> int:
    """Write each row's atom count, or FAILED, and concatenate the rows' atoms and weights. Return the entry count."""
    count = clear_active_set(state, len(state.atoms))
    entry_count = 0
    for row in range(len(correlations)):
        gram = grams[row if len(grams) > 1 else 0]
        if not use_warm_start:
            count = clear_active_set(state, count)
        while True:  # A failed warm start is retried once from an empty active set.
            is_cold_start = count == 0
            count = counts[row] = solve_row(state, count, gram, correlations, row, alpha, tolerances[row])
            if count >= 0:
                break
            count = clear_active_set(state, len(state.atoms))
            if is_cold_start:
                break
        write_sorted_code(state, count, atoms, weights, entry_count)
        entry_count += count
    return entry_count


class ActiveSetSolver:
    """Solves problems with `width` unknowns, a multiple of LANES, of which at most `rank` are non-zero."""

    def __init__(self, width: int, rank: int, dtype: type = np.float32) -> None:
        capacity = round_up(rank + 2, LANES)
        self.state = ActiveSet(
            atoms=allocate_aligned((capacity,), np.int32),
            weights=allocate_aligned((capacity,), dtype),
            inverse=allocate_aligned((capacity, capacity), dtype),
            cross_gram=allocate_aligned((capacity, LANES), dtype),
            direction=allocate_aligned((capacity,), dtype),
            gradient=allocate_aligned((width,), dtype),
        )

    def solve_block(
        self, grams: Array, correlations: Array, alpha: float, scales: Array, use_warm_start: bool
    ) -> tuple[Array, Array, Array]:
        """Return each row's atom count (n,), or FAILED, and the rows' concatenated atoms and weights.

        `grams` is (1 or n, atoms, width) and `correlations` is (n, width). `scales` (n,) multiplies the tolerance.
        """
        dtype = self.state.weights.dtype
        counts = np.empty(len(correlations), np.int32)
        atoms = np.empty(len(correlations) * len(self.state.atoms), np.int32)
        weights = np.empty(len(atoms), dtype)
        tolerances = (scales * TOLERANCES[dtype]).astype(dtype)
        entry_count = solve_rows(
            self.state, grams, correlations, dtype.type(alpha), tolerances, use_warm_start, counts, atoms, weights
        )
        return counts, atoms[:entry_count].copy(), weights[:entry_count].astype(np.float32)
