"""Distributed ridge regression: each conjugate gradient step is one pass of the workers over the stored rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from hopool.execution.context import ExecutionContext
from hopool.execution.tasks import load_once
from hopool.files import Location
from hopool.job.settings import ClassifierSettings
from hopool.methods.classifiers.conjugate_gradient import RidgeProblem, build_sketch, sum_curvature, sum_first_pass
from hopool.methods.classifiers.targets import POSITIVE, UNKNOWN, to_dense_targets
from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.methods.numerics.learning import sum_states
from hopool.models.predictor import locate_basis
from hopool.store.matrix import RowSelection, sum_over_blocks

MAX_BATCH_WEIGHTS = 2**24  # Columns whose weights exceed this are solved in several batches.
MAX_SKETCH_VALUES = 2**23
MAX_SKETCH_RANK = 256


@dataclass(frozen=True)
class FeatureFile:
    """Rows of one .npz file, with the reading methods of a `RowSelection`."""

    file: Location
    indices: Array | slice = slice(None)

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, indices=rows)

    def iter_blocks(self) -> Iterator[Array]:
        yield self.file.require_arrays()["features"][self.indices]

    def read_columns(self, columns: slice) -> Array:
        return next(self.iter_blocks())[:, columns]


class Partition(NamedTuple):
    """The rows that one task streams."""

    features: RowSelection | FeatureFile
    span: slice  # their range among the training rows


class RidgeSolution(NamedTuple):
    weights: RowSelection  # (n_columns, n_features)
    bias: Array  # (n_columns,)


def load_shared_arrays(file: Location) -> State:
    return load_once(file, file.require_arrays)


class StreamingRidge:
    """Every pass is checkpointed in `scratch`, and the driver holds only weights. `penalties` has one per feature."""

    def __init__(
        self,
        settings: ClassifierSettings,
        context: ExecutionContext,
        scratch: Location,
        partitions: list[Partition],
        penalties: Array,
    ) -> None:
        self.settings, self.context, self.scratch = settings, context, scratch
        self.partitions, self.penalties = partitions, penalties
        self.n_passes = 0

    def solve_columns(self, labels: sparse.csr_matrix) -> RidgeSolution:
        """Fit one set of weights for each column of the label matrix."""
        weights = locate_basis(self.scratch / "ridge", labels.shape[1], len(self.penalties))
        batches = self._split_columns(weights.n_rows, weights.block_rows)
        totals = self._load_totals(labels, batches[0])
        problem = RidgeProblem(labels.shape[0], totals, self._load_sketch(batches[0])[1], self.penalties)
        biases = []
        for batch in batches:
            solution = problem.uncentre_weights(self._solve_batch(problem, labels, batch))
            weights.write_block(solution[:-1].T, batch.start)
            biases.append(solution[-1])
        return RidgeSolution(RowSelection(weights, np.arange(weights.n_rows)), np.concatenate(biases))

    def score_rows(self, solution: RidgeSolution, columns: slice, rows: Array) -> Array:
        """Return the outputs of `columns` for the training `rows`, which are in ascending order."""
        tasks, sizes = [], []
        for features, span in self.partitions:
            if len(selected := rows[(rows >= span.start) & (rows < span.stop)]):
                tasks.append(partial(_multiply_rows, features[selected - span.start], solution.weights[columns]))
                sizes.append(len(selected))
        return np.concatenate(list(self.context.run_stage("calibrate", tasks, sizes, "rows"))) + solution.bias[columns]

    def sum_outputs_by_class(self, solution: RidgeSolution, labels: sparse.csr_matrix, class_sizes: Array) -> Array:
        """Return the outputs of the first `len(class_sizes)` columns, summed over the rows of each one's class."""
        n_classes, matrix = len(class_sizes), solution.weights.matrix
        weights, sums = solution.weights[:n_classes], np.outer(class_sizes, solution.bias[:n_classes])
        for batch in self._split_columns(matrix.n_rows, matrix.block_rows):
            if batch.start < n_classes:
                # With targets of +1 and -1, the first pass's totals give the sum of each class's rows.
                totals = self._load_totals(labels, batch)
                row_sums = (totals["products"] + totals["sums"][:, None]).T[: n_classes - batch.start] / 2
                for block in matrix.get_column_blocks():
                    sums[batch] += row_sums[:, block] @ weights.read_columns(block).T
        return sums

    def _split_columns(self, n_columns: int, multiple: int) -> list[slice]:
        return split_range(0, n_columns, max(1, MAX_BATCH_WEIGHTS // len(self.penalties) // multiple) * multiple)

    def _run_pass(self, function: Callable[..., State], direction_file: Location, labels: sparse.csr_matrix) -> State:
        tasks = (
            partial(_stream_partition, function, direction_file, features, labels[span])
            for features, span in self.partitions
        )
        sizes = [span.stop - span.start for _, span in self.partitions]
        return sum_states(self.context.run_stage("stream signatures", tasks, sizes, "rows"))

    def _load_sketch(self, batch: slice) -> tuple[Location, Array]:
        """Only the first batch's sketch is used, so the others have rank 1."""
        rank = 1 if batch.start else int(np.clip(MAX_SKETCH_VALUES // len(self.penalties), 16, MAX_SKETCH_RANK))
        file, task = self.scratch / f"sketch-{rank}.npz", partial(_compute_sketch, self.partitions[0].features, rank)
        sketch = file.load_or_compute_arrays(lambda: sum_states(self.context.executor.map_tasks("sketch", [task])))
        return file, sketch["direction"]

    def _load_totals(self, labels: sparse.csr_matrix, batch: slice) -> State:
        file = self.scratch / f"totals-{batch.start}-{batch.stop}.npz"
        return file.load_or_compute_arrays(
            lambda: self._run_pass(sum_first_pass, self._load_sketch(batch)[0], labels[:, batch])
        )

    def _solve_batch(self, problem: RidgeProblem, labels: sparse.csr_matrix, batch: slice) -> Array:
        checkpoint, batch_labels = self.scratch / f"checkpoint-{batch.start}-{batch.stop}.npz", labels[:, batch]
        if (state := checkpoint.read_arrays()) is None:
            state = problem.initialize_state(self._load_totals(labels, batch)["products"], *_sum_targets(batch_labels))
        while state["progress"] > self.settings.tolerance and state["passes"] < self.settings.passes:
            file = self.scratch / f"direction-{batch.start}-{state['passes']}.npz"
            file.write_arrays({"direction": problem.uncentre_weights(state["direction"]).astype(np.float32)})
            state = problem.update_state(state, self._run_pass(sum_curvature, file, batch_labels)["curvature"])
            checkpoint.write_arrays(state)
        if state["progress"] > self.settings.tolerance:
            self.context.add_note(
                f"the solver stopped at classifier.passes = {self.settings.passes}, "
                f"while its loss was still falling by {state['progress']:.2%} per pass"
            )
        self.n_passes += int(state["passes"]) + 1
        return state["solution"]


def _sum_targets(labels: sparse.csr_matrix) -> tuple[Array, Array]:
    """Return the sum and the number of each column's known targets. In a float matrix, those are the non-zero ones."""
    if labels.dtype.kind == "f":
        return labels.toarray().sum(axis=0), labels.getnnz(axis=0)
    n_known = labels.shape[0] - (labels == UNKNOWN).getnnz(axis=0)
    return 2 * (labels == POSITIVE).getnnz(axis=0) - n_known, n_known


def _compute_sketch(features: RowSelection | FeatureFile, rank: int) -> State:
    blocks = []
    for block in features.iter_blocks():
        blocks.append(block)
        if sum(map(len, blocks)) >= rank:
            break
    return {"direction": build_sketch(np.concatenate(blocks)[:rank])}


def _stream_partition(
    function: Callable[..., State], file: Location, features: RowSelection | FeatureFile, labels: sparse.csr_matrix
) -> State:
    def iter_labelled_blocks() -> Iterator[tuple[Array, Array]]:
        targets = to_dense_targets(labels)
        for block in features.iter_blocks():
            yield block, targets[: len(block)]
            targets = targets[len(block) :]

    return function(iter_labelled_blocks(), load_shared_arrays(file)["direction"])


def _multiply_rows(features: RowSelection | FeatureFile, weights: RowSelection) -> Array:
    return sum_over_blocks("linear", features.read_columns, weights.read_columns, weights.matrix.get_column_blocks())
