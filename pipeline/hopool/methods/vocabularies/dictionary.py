"""Online dictionary learning, for the sparse coder and the locality-constrained coders.

For fixed codes c, the cost is quadratic in the atoms. Its Hessian, the sum of cc', is bounded by the diagonal matrix of
its row sums. Each atom can therefore take an independent step, its negative gradient divided by its row sum (its
curvature), and the cost still decreases. This is fast because no statistic is larger than the dictionary: no matrix of
shape (size, size) is accumulated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from hopool.errors import RequestError
from hopool.methods.coding.sparse_coding import SparseCoder, validate_alpha
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.jit import validate_matrix
from hopool.methods.numerics.learning import (
    Schedule,
    plan_minibatches,
    reinitialize_unused_words,
    run_learners,
    take_distinct_rows,
)
from hopool.methods.numerics.normalise import normalise_rows, normalise_vector
from hopool.methods.numerics.products import compute_residuals, compute_weighted_sums

STEPS = 50
INITIAL_LEARNING_RATE = 1.9  # Any rate below 2 lowers the batch's cost.
# For LLC and LcSA, the weight of each word's squared distance from the descriptors that use it. Without this term,
# words move away from the data until few are among any descriptor's nearest neighbours.
LOCALITY_WEIGHT = 1.0
CURVATURE_DECAY = 0.8  # of the exponential moving average, per step


def get_default_batch_size(size: int) -> int:
    return max(4096, size // 2)


@dataclass(frozen=True)
class OnlineDictionary:
    """A `Learner` of `size` atoms. Sparse coding requires `unit_atoms`; the other coders start from k-means words."""

    size: int
    make_coder: Callable[[Array], Callable[[Array], sparse.csr_matrix]]
    unit_atoms: bool
    step_count: int
    batch_size: int
    seed: int

    def initialize_state(self, state: State, sample: Array) -> State:
        if state:
            words = state["words"]
        else:
            words = take_distinct_rows((normalise_vector(row) for row in sample if row.any()), self.size)
        return {"words": words, "curvature": np.zeros(self.size)}

    def plan_steps(self, row_count: int) -> Schedule:
        return plan_minibatches(row_count, self.batch_size, self.step_count, span_size=2048)

    def compute_statistics(self, state: State, batch: Array) -> State:
        words = state["words"]
        codes = self.make_coder(words)(batch)
        residuals = compute_residuals(batch, codes, words)
        code_sums = codes @ np.ones(self.size, np.float32)
        squared_errors = np.einsum("ij,ij->i", residuals, residuals)
        scalars = np.stack([code_sums, squared_errors, np.ones_like(squared_errors)], axis=1)
        curvature, error, mass = compute_weighted_sums(codes, scalars).T
        descent = compute_weighted_sums(codes, residuals)  # the negative gradient, (size, length)
        if not self.unit_atoms:
            descent += LOCALITY_WEIGHT * (compute_weighted_sums(codes, batch) - mass[:, None] * words)
            curvature = curvature + LOCALITY_WEIGHT * mass
        return {"descent": descent, "curvature": curvature, "error": error, "mass": mass}

    def update_state(self, state: State, totals: State, step: int) -> State:
        words, descent = state["words"], totals["descent"]
        moving_average = CURVATURE_DECAY * state["curvature"] + (1 - CURVATURE_DECAY) * totals["curvature"]
        # The bias-corrected average limits the step of an atom that few descriptors of this batch use.
        curvature = np.maximum(moving_average / (1 - CURVATURE_DECAY ** (step + 1)), totals["curvature"])
        learning_rate = INITIAL_LEARNING_RATE * (1 - step / self.step_count)
        step_sizes = learning_rate / np.maximum(curvature, np.finfo(np.float32).tiny)
        if self.unit_atoms:  # Project onto the tangent space of the unit sphere.
            descent = descent - words * np.einsum("kd,kd->k", descent, words)[:, None]
        words = words + (step_sizes[:, None] * descent).astype(np.float32)
        if step % 5 == 4 and step < 0.8 * self.step_count and curvature.any():
            is_unused = curvature < 0.01 * np.median(curvature[curvature > 0])
            rng = np.random.default_rng([self.seed, step])
            reinitialize_unused_words(words, is_unused, totals["error"], totals["mass"], rng)
        return {"words": normalise_rows(words) if self.unit_atoms else words, "curvature": moving_average}


def learn_dictionary(
    x: ArrayLike, size: int = 800, alpha: float = 0.15, seed: int = 0, steps: int = STEPS, batch: int | None = None
) -> NDArray[np.float32]:
    """Learn a dictionary that minimises the cost of `sparse_code` on the given descriptors.

    Parameters
    ----------
    x : array-like of shape (n_descriptors, n_features)
        Training descriptors, with at least `size` distinct non-zero directions.
    size : int, default 800
        Number of atoms.
    alpha : float, default 0.15
        Weight of the L1 penalty. Use the same value in `sparse_code`.
    seed : int, default 0
        Seed for shuffling and initialization. The same arguments give the same dictionary.
    steps : int, default 50
        Number of minibatch updates.
    batch : int, optional
        Approximate number of descriptors per update. The default is ``max(4096, size // 2)``.

    Returns
    -------
    ndarray of shape (size, n_features), float32
        The atoms, each of unit norm.

    Raises
    ------
    RequestError
        If `x` has too few distinct rows or a value that is not finite, or a parameter is out of range.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).random((500, 16))
    >>> learn_dictionary(x, size=32).shape
    (32, 16)
    """
    batch = get_default_batch_size(size) if batch is None else batch
    if min(size, steps, batch) < 1:
        raise RequestError(f"size, steps and batch must be at least 1; got size={size}, steps={steps}, batch={batch}")
    make_coder = partial(SparseCoder, alpha=validate_alpha(alpha))
    learner = OnlineDictionary(size, make_coder, unit_atoms=True, step_count=steps, batch_size=batch, seed=seed)
    return run_learners([learner], validate_matrix(x, "x"), seed)["words"]
