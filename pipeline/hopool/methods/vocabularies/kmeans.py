"""Lloyd's k-means algorithm."""

from dataclasses import dataclass

import numpy as np

from hopool.methods.coding.coders import HardCoder
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.learning import (
    Schedule,
    plan_growing_batches,
    reinitialize_unused_words,
    take_distinct_rows,
)
from hopool.methods.numerics.products import compute_moments

STEPS = 30


@dataclass(frozen=True)
class KMeans:
    """A `Learner` of `words` (size, length), initialized with the sample's first distinct rows."""

    size: int
    step_count: int
    seed: int

    def initialize_state(self, state: State, sample: Array) -> State:
        return {"words": take_distinct_rows(sample, self.size)}

    def plan_steps(self, row_count: int) -> Schedule:
        return plan_growing_batches(row_count, self.size, self.step_count)

    def compute_statistics(self, state: State, batch: Array) -> State:
        mass, first_order, second_order = compute_moments(HardCoder(state["words"])(batch), batch, state["words"])
        return {"mass": mass, "first_order": first_order, "error": second_order.sum(axis=1, dtype=np.float64)}

    def update_state(self, state: State, totals: State, step: int) -> State:
        mass = totals["mass"]
        words = (state["words"] + totals["first_order"] / np.maximum(mass, 1)[:, None]).astype(np.float32)
        reinitialize_unused_words(words, mass == 0, totals["error"], mass, np.random.default_rng([self.seed, step]))
        return {"words": words}
