"""Ridge regression by preconditioned conjugate gradients, for rows that can only be streamed.

It minimises |known * (X w + b - y)|^2 + sum(penalties * w^2) for many columns y at once, so that one pass over X serves
them all. The unknowns are w and, in their last row, the prediction at the mean row.
"""

from collections.abc import Iterable

import numpy as np

from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.learning import sum_states


def build_sketch(rows: Array) -> Array:
    """Return weights (n_features + 1, rank), intercepts last, that span `rows` and so favour the leading directions."""
    mean, variances = rows.mean(axis=0), rows.var(axis=0)
    deviations = np.sqrt(variances + 0.3 * variances.mean() + np.float32(1e-20))[:, None]
    weights = orthonormalize_columns((rows - mean).T / deviations)[1] / deviations
    return np.vstack([weights, -mean @ weights])


def orthonormalize_columns(columns: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of `columns @ columns.T` above rounding error, ascending, and their eigenvectors."""
    values, vectors = _decompose_symmetric(columns.T @ columns)
    return values, columns @ (vectors / np.sqrt(values)).astype(np.float32)


def _decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrix.astype(np.float64))
    is_significant = values > 1e-5 * values.max(initial=0)
    return values[is_significant], vectors[:, is_significant]


def _multiply_hessian(x: Array, direction: Array, known: Array | bool) -> Array:
    fitted = (x @ direction[:-1] + direction[-1]) * known
    return np.vstack([(fitted.T @ x).T, fitted.sum(axis=0)])


def sum_first_pass(blocks: Iterable[tuple[Array, Array]], sketch: Array) -> State:
    """Sum x, x^2, x y and the Hessian times `sketch` over blocks of (rows, targets)."""

    def sum_block(x: Array, targets: Array) -> State:
        products = x.T @ np.hstack([targets, np.ones((len(x), 1))], dtype=np.float32)
        totals = {"products": products[:, :-1], "sums": products[:, -1], "squares": np.einsum("ij,ij->j", x, x)}
        return {name: value.astype(np.float64) for name, value in totals.items()} | {
            "sketched": _multiply_hessian(x, sketch, True)
        }

    return sum_states(sum_block(*block) for block in blocks)


def sum_curvature(blocks: Iterable[tuple[Array, Array]], direction: Array) -> State:
    """Sum [X 1]' known [X 1] direction over blocks of (rows, targets)."""
    return sum_states({"curvature": _multiply_hessian(x, direction, targets != 0)} for x, targets in blocks)


class RidgeProblem:
    """The preconditioner is the Hessian's diagonal, and its Nystrom approximation along the sketch.

    That approximation comes from every row and never exceeds the Hessian. One made from a sample alone needs twice the
    passes, as the largest eigenvalues leak through its errors.
    """

    def __init__(self, n_rows: int, totals: State, sketch: Array, penalties: Array) -> None:
        self.n_rows, self.mean, self.penalties = n_rows, totals["sums"] / n_rows, penalties
        self.diagonal = np.maximum(totals["squares"] - n_rows * self.mean**2, 0) + penalties
        hessian_product = self.centre_products(totals["sketched"])[:-1].astype(np.float32)
        values, vectors = _decompose_symmetric(sketch[:-1].T @ hessian_product)
        factor = hessian_product @ (vectors / np.sqrt(values)).astype(np.float32)
        values, self.directions = orthonormalize_columns(factor / np.sqrt(self.diagonal, dtype=np.float32)[:, None])
        # The leading eigenvalues are shrunk to the mean of the remaining ones.
        remaining_trace = (1 - penalties / self.diagonal).sum() - values.sum()
        level = max(remaining_trace / max(min(n_rows, len(penalties)) - len(values), 1), values.min(initial=1.0), 1e-3)
        self.shrinkage = np.maximum(1 - level / values, 0)

    def apply_preconditioner(self, residual: Array) -> Array:
        root = np.sqrt(self.diagonal)[:, None]
        scaled = residual[:-1] / root
        along = (self.directions.T @ scaled.astype(np.float32)) * self.shrinkage[:, None]
        scaled -= self.directions @ along.astype(np.float32)
        return np.vstack([scaled / root, residual[-1] / self.n_rows])

    def uncentre_weights(self, unknowns: Array) -> Array:
        """Return the weights with the ordinary intercept as their last row."""
        return np.vstack([unknowns[:-1], unknowns[-1] - self.mean @ unknowns[:-1]])

    def centre_products(self, products: Array) -> Array:
        return np.vstack([products[:-1] - np.outer(self.mean, products[-1]), products[-1]])

    def initialize_state(self, products: Array, targets_sum: Array, n_known: Array) -> State:
        residual = self.centre_products(np.vstack([products, targets_sum]))
        state = {
            "solution": np.zeros_like(residual),
            "residual": residual,
            "direction": self.apply_preconditioner(residual),
        }
        return state | {"loss": n_known.astype(float), "progress": np.array(np.inf), "passes": np.array(0)}

    def update_state(self, state: State, curvature: Array) -> State:
        """Take one step, given `sum_curvature` of the uncentred direction. `progress` is the relative loss drop."""
        direction, hessian_product = state["direction"], self.centre_products(curvature)
        hessian_product[:-1] += self.penalties[:, None] * direction[:-1]
        slope, curvature_along = (
            np.einsum("dc,dc->c", direction, other) for other in (state["residual"], hessian_product)
        )
        curvature_along = np.where(curvature_along > 0, curvature_along, np.inf)
        residual = state["residual"] - slope / curvature_along * hessian_product
        # Explicit conjugation to the last direction is more stable in float32 than the Fletcher-Reeves ratio.
        next_direction = self.apply_preconditioner(residual)
        next_direction -= np.einsum("dc,dc->c", next_direction, hessian_product) / curvature_along * direction
        loss = np.maximum(state["loss"] - slope**2 / curvature_along, 1e-12)
        updated = {
            "solution": state["solution"] + slope / curvature_along * direction,
            "residual": residual,
            "direction": next_direction,
        }
        return updated | {
            "loss": loss,
            "progress": (slope**2 / curvature_along / loss).max(),
            "passes": state["passes"] + 1,
        }
