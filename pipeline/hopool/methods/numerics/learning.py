"""The driver of all learners: compute statistics of batches, sum them in order, then update the state.

A batch is a span (slice) of a shuffled sample. The spans depend only on the sample's length and the learner's settings,
so the result does not depend on the number of workers.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array, State, split_range

# Applies a function to the sample's rows in each span, in process or on a cluster, and yields the results in order.
MapSpans = Callable[[Callable[[Array], State], Sequence[slice]], Iterable[State]]
type Schedule = list[list[slice]]  # for each step, the spans whose statistics are summed

MAX_SPAN_ROWS = 16_384


class Learner(Protocol):
    """An iterative algorithm whose update depends on the sample only through sums over rows."""

    def initialize_state(self, state: State, sample: Array) -> State:
        """Return the initial state, given the final `state` of the preceding learner."""

    def plan_steps(self, row_count: int) -> Schedule:
        """Return the spans of each step, for a sample of `row_count` rows."""

    def compute_statistics(self, state: State, batch: Array) -> State:
        """Return the additive statistics of `batch` (rows, length)."""

    def update_state(self, state: State, totals: State, step: int) -> State:
        """Return the next state, given the summed statistics of step number `step`."""


def sum_states(terms: Iterable[State]) -> State:
    """Sum the arrays of each key, in iteration order."""
    totals: State = {}
    for term in terms:
        for name, value in term.items():
            totals[name] = np.add(totals[name], value, out=totals[name]) if name in totals else np.array(value)
    return totals


def learn_from_spans(learners: Sequence[Learner], row_count: int, map_spans: MapSpans) -> State:
    """Run `learners` in sequence, each starting from the final state of the preceding one."""
    state: State = {}
    for learner in learners:
        (state,) = map_spans(partial(learner.initialize_state, state), [slice(0, row_count)])
        for step, spans in enumerate(learner.plan_steps(row_count)):
            totals = sum_states(map_spans(partial(learner.compute_statistics, state), spans))
            state = learner.update_state(state, totals, step)
    return state


def shuffle_rows(x: Array, seed: int) -> Array:
    return x.take(np.random.default_rng(seed).permutation(len(x)), axis=0)


def make_local_mapper(sample: Array) -> MapSpans:
    """Return a `MapSpans` that runs in this process."""
    return lambda function, spans: (function(sample[span]) for span in spans)


def run_learners(learners: Sequence[Learner], x: Array, seed: int) -> State:
    """Shuffle the rows of `x` and run `learners` on them in this process."""
    return learn_from_spans(learners, len(x), make_local_mapper(shuffle_rows(x, seed)))


def plan_minibatches(row_count: int, batch_size: int, step_count: int, span_size: int = MAX_SPAN_ROWS) -> Schedule:
    """Cycle through equal batches of about `batch_size` rows, each split into equal spans of about `span_size`."""
    batch_count = max(1, round(row_count / batch_size))
    edges = [row_count * index // batch_count for index in range(batch_count + 1)]
    batch_rows = -(-row_count // batch_count)
    span_rows = -(-batch_rows // max(1, round(batch_rows / span_size)))
    batch_indices = (step % batch_count for step in range(step_count))
    return [split_range(edges[index], edges[index + 1], span_rows) for index in batch_indices]


def plan_growing_batches(row_count: int, word_count: int, step_count: int) -> Schedule:
    """Use minibatches for the first two thirds of the steps, while updates are large, and then the full sample."""
    minibatch_steps = 2 * step_count // 3
    minibatches = plan_minibatches(row_count, max(row_count // 4, 64 * word_count), minibatch_steps)
    return minibatches + [split_range(0, row_count, MAX_SPAN_ROWS)] * (step_count - minibatch_steps)


def take_distinct_rows(rows: Iterable[Array], count: int) -> Array:
    """Return the first `count` distinct rows, or raise RequestError if there are fewer."""
    distinct_rows: dict[bytes, Array] = {}
    for row in rows:
        distinct_rows.setdefault((row + np.float32(0)).tobytes(), row)  # Adding zero converts -0.0 to 0.0.
        if len(distinct_rows) == count:
            return np.stack(list(distinct_rows.values()))
    raise RequestError(
        f"{count:,} words cannot be learnt from {len(distinct_rows):,} distinct descriptors: "
        "lower the vocabulary's size (vocabulary.size), or provide more or larger images"
    )


def reinitialize_unused_words(
    words: Array, is_unused: Array, errors: Array, mass: Array, rng: np.random.Generator
) -> None:
    """Replace unused rows of `words` (size, length), in place, by perturbed copies of those with the largest errors.

    `errors` (size,) is each word's summed squared error, and `mass` (size,) its summed assignment weight.
    """
    count = min(is_unused.sum(), (~is_unused & (errors > 0)).sum())
    sources = np.argsort(-np.where(is_unused, -1, errors), kind="stable")[:count]
    deviations = 0.3 * np.sqrt(errors[sources] / mass[sources] / words.shape[1])
    noise = rng.standard_normal((count, words.shape[1]))
    words[np.flatnonzero(is_unused)[:count]] = words[sources] + deviations[:, None] * noise
