"""A mixture of diagonal Gaussians, fitted by expectation maximisation from k-means words."""

from dataclasses import dataclass

import numpy as np

from hopool.methods.coding.coders import HardCoder
from hopool.methods.coding.posteriors import PosteriorCoder
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.learning import Schedule, plan_growing_batches
from hopool.methods.numerics.products import compute_moments

STEPS = 60
KMEANS_STEPS = 6


@dataclass(frozen=True)
class Mixture:
    """A `Learner` of `weights` (size,), and of means `words` and `variances` (size, length).

    `variance_floor` is the minimum variance. Its default is 0.001 times the sample's mean variance.
    """

    size: int
    step_count: int
    variance_floor: float | None = None

    def initialize_state(self, state: State, sample: Array) -> State:
        floor = self.variance_floor or max(1e-3 * sample[:4096].var(axis=0, dtype=np.float64).mean(), 1e-12)
        return {"words": state["words"], "floor": np.array([floor])}

    def plan_steps(self, row_count: int) -> Schedule:
        return plan_growing_batches(row_count, self.size, self.step_count)

    def compute_statistics(self, state: State, batch: Array) -> State:
        words = state["words"]
        # The first step has no variances yet, so it uses hard assignment.
        coder = PosteriorCoder(state["weights"], words, state["variances"]) if "weights" in state else HardCoder(words)
        mass, first_order, second_order = compute_moments(coder(batch), batch, words)
        return {"mass": mass, "first_order": first_order, "second_order": second_order}

    def update_state(self, state: State, totals: State, step: int) -> State:
        mass = np.maximum(totals["mass"], 1e-3)[:, None]
        shift = totals["first_order"] / mass
        variances = np.maximum(totals["second_order"] / mass - shift**2, state["floor"])
        parameters = {"weights": mass[:, 0] / mass.sum(), "words": state["words"] + shift, "variances": variances}
        return {name: values.astype(np.float32) for name, values in parameters.items()} | {"floor": state["floor"]}
