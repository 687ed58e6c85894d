"""Non-negative sparse coding (first paper, equation 4), with the squared error halved as in SPAMS and scikit-learn."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from hopool.errors import RequestError
from hopool.methods.coding.active_set import FAILED, TOLERANCES, ActiveSetSolver
from hopool.methods.coding.neighbours import select_top_k
from hopool.methods.numerics.arrays import Array, round_up, split_range
from hopool.methods.numerics.csr import RowBlock, concatenate_row_blocks, scatter_rows
from hopool.methods.numerics.jit import allocate_aligned, pad_rows, validate_matrix
from hopool.methods.numerics.simd import LANES

MIN_BLOCK_ROWS = 96
BLOCK_VALUES = 80_000  # This many correlations fit in the cache together with the active atoms' Gram rows.
MAX_FULL_GRAM_SIZE = 8192  # atoms; a Gram matrix of 256 MB
MIN_WORKING_SET_SIZE = 64
WORKING_SET_BLOCK_ROWS = 256


def solve_independent_problems(grams: Array, correlations: Array, alpha: float, scales: Array) -> Array:
    """Return dense solutions (n, m) of n problems with separate Gram matrices (n, m, m), computed in float64."""
    size = correlations.shape[1]
    grams = pad_rows(grams, LANES, dtype=np.float64)
    correlations = pad_rows(correlations, LANES, -np.inf, np.float64)
    solver = ActiveSetSolver(correlations.shape[1], size, np.float64)
    counts, atoms, weights = solver.solve_block(grams, correlations, alpha, scales, use_warm_start=False)
    if (counts == FAILED).any():
        raise RequestError(
            f"the atoms are nearly linearly dependent, so coding with alpha={alpha:g} does not converge: "
            "increase alpha or remove duplicate atoms"
        )
    return concatenate_row_blocks([(counts, atoms, weights)], size).toarray()


class SparseCoder:
    """Maps descriptors (n, length) to sparse codes (n, size) for the dictionary `atoms` (size, length)."""

    def __init__(self, atoms: Array, alpha: float) -> None:
        self.atoms = atoms
        self.alpha = alpha
        self.max_atom_norm = float(np.linalg.norm(atoms, axis=1).max())
        self.transposed_atoms = pad_rows(atoms.T, LANES)
        self.padded_size = self.transposed_atoms.shape[1]

    @cached_property
    def gram(self) -> Array:
        """The Gram matrix, of shape (1, size, padded_size)."""
        gram = allocate_aligned((1, len(self.atoms), self.padded_size))
        np.matmul(self.atoms, self.transposed_atoms, out=gram[0])
        return gram

    def __call__(self, x: Array) -> sparse.csr_matrix:
        scales = np.sqrt(np.einsum("ij,ij->i", x, x)) * self.max_atom_norm  # bounds on each row's correlations
        if len(self.atoms) > MAX_FULL_GRAM_SIZE:
            return self.encode_without_gram(x, scales)
        codes, has_failed = self.encode_with_gram(x, scales)
        if has_failed.any():
            codes = codes + scatter_rows(self.encode_without_gram(x[has_failed], scales[has_failed]), has_failed)
        return codes

    def encode_with_gram(self, x: Array, scales: Array) -> tuple[sparse.csr_matrix, Array]:
        """Return codes computed in float32, and a mask (n,) of the rows that failed verification and are empty."""
        block_rows = max(MIN_BLOCK_ROWS, BLOCK_VALUES // len(self.atoms))
        solver = ActiveSetSolver(self.padded_size, min(self.atoms.shape))
        buffer = allocate_aligned((min(block_rows, len(x)), self.padded_size), zeroed=False)
        has_failed = np.empty(len(x), bool)
        row_blocks = []
        for rows in split_range(0, len(x), block_rows):
            correlations = np.matmul(x[rows], self.transposed_atoms, out=buffer[: rows.stop - rows.start])
            counts, atoms, weights = solver.solve_block(
                self.gram, correlations, self.alpha, scales[rows], use_warm_start=True
            )
            has_failed[rows] = counts == FAILED
            row_blocks.append((np.maximum(counts, 0), atoms, weights))
        return concatenate_row_blocks(row_blocks, len(self.atoms)), has_failed

    def encode_without_gram(self, x: Array, scales: Array) -> sparse.csr_matrix:
        """Return codes computed in float64, in memory that is linear in the number of atoms."""
        spans = split_range(0, len(x), WORKING_SET_BLOCK_ROWS)
        row_blocks = (self._solve_working_sets(x[rows], scales[rows]) for rows in spans)
        return concatenate_row_blocks(row_blocks, len(self.atoms))

    def _solve_working_sets(self, x: Array, scales: Array) -> RowBlock:
        """Solve exactly on each descriptor's working set, and repeat until no other atom would lower its cost.

        A working set holds the descriptor's active atoms and those most correlated with its residual.
        """
        size = len(self.atoms)
        tolerances = TOLERANCES[np.dtype(np.float32)] * scales
        buffer = allocate_aligned((len(x), self.padded_size), zeroed=False)
        biases = pad_rows(np.full(size, -self.alpha, np.float32), LANES, -np.inf)
        codes = sparse.csr_matrix((len(x), size), dtype=np.float32)
        pending = np.arange(len(x))
        while True:
            pending_codes = codes[pending]
            residuals = x[pending] - pending_codes @ self.atoms
            correlations = np.matmul(residuals, self.transposed_atoms, out=buffer[: len(pending)])
            correlations[pending_codes.nonzero()] = np.inf  # Active atoms stay in the working set.
            max_active_count = int(np.diff(pending_codes.indptr).max())
            set_size = min(size, max(MIN_WORKING_SET_SIZE, round_up(max_active_count + LANES, LANES)))
            working_sets, gradients = select_top_k(correlations, biases, set_size)
            is_suboptimal = ((gradients > tolerances[pending, None]) & (gradients < np.inf)).any(axis=1)
            if not is_suboptimal.any():
                return np.diff(codes.indptr), codes.indices, codes.data

            pending, working_sets = pending[is_suboptimal], working_sets[is_suboptimal]
            atoms = self.atoms[working_sets].astype(np.float64)  # (pending, set_size, length)
            weights = solve_independent_problems(
                atoms @ atoms.transpose(0, 2, 1),
                np.einsum("nkd,nd->nk", atoms, x[pending]),
                self.alpha,
                scales[pending],
            )
            updated = sparse.csr_matrix(
                (weights.ravel(), (pending.repeat(set_size), working_sets.ravel())), codes.shape
            )
            converged = sparse.diags(~np.isin(np.arange(len(x)), pending), dtype=np.float32) @ codes
            codes = (converged + updated).sorted_indices()


def sparse_code(x: ArrayLike, atoms: ArrayLike, alpha: float = 0.15) -> sparse.csr_matrix:
    """Compute the non-negative sparse code of each descriptor.

    The code of a row of `x` is the ``c >= 0`` that minimises ``0.5 * ||x - c @ atoms||**2 + alpha * sum(c)``.

    Parameters
    ----------
    x : array-like of shape (n_descriptors, n_features)
        Descriptors. Coding is fastest if consecutive rows are similar, as those of `dense_sift` are.
    atoms : array-like of shape (n_atoms, n_features)
        The dictionary, such as the result of `learn_dictionary`.
    alpha : float, default 0.15
        Weight of the L1 penalty: non-negative. Larger values give sparser codes.

    Returns
    -------
    scipy.sparse.csr_matrix of shape (n_descriptors, n_atoms), float32
        The codes, with sorted indices.

    Raises
    ------
    RequestError
        If the shapes are inconsistent, a value is not finite, or `alpha` is negative.

    Examples
    --------
    >>> import numpy as np
    >>> sparse_code([[0.8, 0.1, -0.5]], np.eye(3), alpha=0.2).toarray().round(4)
    array([[0.6, 0. , 0. ]], dtype=float32)
    """
    atoms = validate_matrix(atoms, "atoms")
    if len(atoms) == 0:
        raise RequestError(f"atoms must have at least one row; got shape {atoms.shape}")
    return SparseCoder(atoms, validate_alpha(alpha))(validate_matrix(x, "x", atoms.shape[1]))


def validate_alpha(alpha: float) -> float:
    if not 0 <= alpha < np.inf:
        raise RequestError(f"alpha must be finite and non-negative; got {alpha}")
    return float(alpha)
