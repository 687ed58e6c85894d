"""Principal component analysis of descriptors."""

from dataclasses import dataclass

import numpy as np

from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.methods.numerics.learning import MAX_SPAN_ROWS, Schedule


@dataclass(frozen=True)
class PrincipalComponents:
    """A `Learner` of `mean` (length,) and `projection` (length, n_components).

    With `whiten`, each component has variance 1 / n_components, so descriptors have about unit norm, like SIFT's.
    """

    n_components: int
    whiten: bool

    def initialize_state(self, state: State, sample: Array) -> State:
        return {"origin": sample[:1024].mean(axis=0)}  # Moments about a point near the mean avoid cancellation.

    def plan_steps(self, row_count: int) -> Schedule:
        return [split_range(0, row_count, MAX_SPAN_ROWS)]

    def compute_statistics(self, state: State, batch: Array) -> State:
        offsets = batch - state["origin"]
        return {
            "count": np.array(len(batch)),
            "first_order": offsets.sum(axis=0, dtype=np.float64),
            "second_order": (offsets.T @ offsets).astype(np.float64),
        }

    def update_state(self, state: State, totals: State, step: int) -> State:
        shift = totals["first_order"] / totals["count"]
        variances, components = np.linalg.eigh(totals["second_order"] / totals["count"] - np.outer(shift, shift))
        variances, components = variances[::-1][: self.n_components], components[:, ::-1][:, : self.n_components]
        # An eigenvector's sign is arbitrary, so make its largest entry positive.
        components = components * np.sign(components[np.abs(components).argmax(axis=0), np.arange(self.n_components)])
        if self.whiten:
            components = components / np.sqrt(np.maximum(variances, 1e-6 * variances[0] + 1e-30) * self.n_components)
        return {
            "mean": (state["origin"] + shift).astype(np.float32),
            "projection": components.astype(np.float32, order="C"),
        }


def project_descriptors(x: Array, state: State) -> Array:
    """Return `(x - mean) @ projection` without allocating a centred copy of `x`."""
    projected = x @ state["projection"]
    projected -= state["mean"] @ state["projection"]
    return projected
