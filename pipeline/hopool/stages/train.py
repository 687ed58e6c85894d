"""Train a classifier exactly, from the Gram matrix of stored signatures."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, NamedTuple, Self

import numpy as np

from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import ClassifierSettings, Job
from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.metrics import compute_metrics
from hopool.methods.classifiers.novelty import fit_prototypes
from hopool.methods.classifiers.selection import Selection, fit_head
from hopool.methods.classifiers.self_training import self_train
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array
from hopool.models.predictor import locate_basis, locate_prototypes
from hopool.stages.blocks import compute_pairwise_sums, copy_rows, write_row_combinations
from hopool.store.matrix import RowSelection

MIN_VALIDATION_ROWS = 100
MAX_EXACT_BYTES = 4 * 10**9  # 10,000 rows of a signature with one part


@dataclass(frozen=True)
class Examples:
    """Stored signatures with their targets, in the store's order."""

    rows: RowSelection
    row_hashes: Array
    targets: Targets
    is_in_projection: Array  # whether the signatures' projection was learnt from the row
    is_labelled: Array  # The targets of the other rows are empty.
    superset: "Examples | None" = None  # rows whose Gram matrix is needed anyway, and contains that of these

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def validation_mask(self) -> Array | bool:
        """A projection preserves the rows that it was learnt from, so only the others behave like new images."""
        is_new = ~self.is_in_projection
        return is_new if is_new.sum() >= max(MIN_VALIDATION_ROWS, len(is_new) // 10) else True

    def take_rows(self, rows: Array) -> Self:
        masks = self.is_in_projection[rows], self.is_labelled[rows]
        return type(self)(self.rows[rows], self.row_hashes[rows], self.targets.take_rows(rows), *masks)

    def take_subset(self, rows: Array) -> Self:
        """Like `take_rows`, for rows whose Gram matrix is to be taken from that of all."""
        return self if len(rows) == len(self) else replace(self.take_rows(rows), superset=self.superset or self)

    @property
    def labelled(self) -> Self:
        return self.take_subset(np.flatnonzero(self.is_labelled))


class Training(NamedTuple):
    head: Head
    description: dict[str, Any]  # the `training` entry of `model.json`
    held_out_scores: Array | None  # of each labelled row, if the solver gives them


def estimate_exact_bytes(job: Job, n_rows: int) -> int:
    """The exact solver holds each part's sums and kernel, the fused kernel, and two matrices of its own."""
    return 8 * n_rows**2 * (2 * len(job.part_edges) + 1)


def count_exact_rows(job: Job) -> int:
    """Return the most rows that the exact solver takes by default."""
    return isqrt(MAX_EXACT_BYTES // estimate_exact_bytes(job, 1))


def uses_exact_solver(job: Job, n_rows: int) -> bool:
    if job.classifier.solver == "auto" and job.classifier.kind != "svm":
        return n_rows <= count_exact_rows(job)
    return job.classifier.solver != "iterative"


def load_kernel_sums(job: Job, examples: Examples, context: ExecutionContext, cache: Location) -> Array:
    """Return the sums over features (n_parts, n_rows, n_rows), computing and caching them if necessary."""
    kernel, superset = job.classifier.kernel, examples.superset
    key = compute_fingerprint("kernel", examples.rows.matrix.location.parent.name, kernel, examples.row_hashes)
    file = cache / f"{key}.npz"
    if superset and uses_exact_solver(job, len(superset)) and not file.get_version():
        rows = np.searchsorted(superset.rows.indices, examples.rows.indices)
        return load_kernel_sums(job, superset, context, cache)[:, rows[:, None], rows]
    return file.load_or_compute_arrays(
        lambda: {"sums": compute_pairwise_sums(context, kernel, examples.rows, job.part_edges)}
    )["sums"]


def fit_dual_head(job: Job, examples: Examples, sums: Array, context: ExecutionContext) -> tuple[Head, Selection]:
    with context.track_stage("cross-validate"):
        return fit_head(job.classifier, sums, examples.targets, job.late_weights, job.seed, examples.validation_mask)


def train_exactly(
    job: Job, examples: Examples, context: ExecutionContext, cache: Location, model_directory: Location
) -> Training:
    """Train, with self-training if some rows have no label, and write the basis into `model_directory`."""
    sums, labelled, rows = load_kernel_sums(job, examples, context, cache), examples.labelled, examples.is_labelled
    head, selection = fit_dual_head(job, labelled, sums if rows.all() else sums[:, rows][..., rows], context)
    # Self-training is accepted by the held-out scores, which would then be optimistic as metrics.
    description = {"solver": "exact", **describe_selection(job, selection, labelled)}
    held_out_scores, self_trained = selection.held_out_scores, None
    if not rows.all():
        with context.track_stage("self-train"):
            self_trained = self_train(job.classifier, sums, rows, labelled.targets, head, selection, job.seed)
        description["self_training"] = {"n_unlabelled": int((~rows).sum()), "is_used": self_trained is not None}
    if self_trained:
        head, held_out_scores = self_trained
    else:
        examples = labelled
    if job.classifier.kernel == "linear":
        basis = locate_basis(model_directory, head.dual.shape[1], job.n_features)
        write_row_combinations(context, examples.rows, head.dual, basis)
        head = replace(head, dual=np.zeros((0, 0)))
    else:
        basis = locate_basis(model_directory, len(examples), job.n_features)
        copy_rows(context, examples.rows, basis)
    basis.write_metadata()
    return Training(head, description, held_out_scores)


def write_prototypes(
    job: Job, examples: Examples, context: ExecutionContext, cache: Location, model_directory: Location
) -> float:
    """Write the prototypes that measure novelty into `model_directory`, and return the novelty's scale."""
    linear_job = job.model_copy(update={"classifier": ClassifierSettings()})
    gram = load_kernel_sums(linear_job, examples, context, cache).sum(axis=0)
    prototypes = locate_prototypes(model_directory, job, examples.targets.n_classes)
    factors, scale = fit_prototypes(gram, examples.targets, prototypes.n_rows, job.seed)
    write_row_combinations(context, examples.rows, factors, prototypes)
    prototypes.write_metadata()
    return scale


def describe_selection(job: Job, selection: Selection, examples: Examples) -> dict[str, Any]:
    rows, targets = np.broadcast_to(examples.validation_mask, len(examples)), examples.targets
    description: dict[str, Any] = {"penalty": selection.penalty}
    if len(selection.part_weights) > 1:
        description["late_weights"] = dict(zip(job.parts, selection.part_weights, strict=True))
    scores, ap = selection.held_out_scores[rows], job.metrics.ap or "step"
    return description | {"cross_validation": compute_metrics(scores, targets.dense[rows], targets.is_multi_label, ap)}
