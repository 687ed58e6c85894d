"""Train and save a model unless it exists, and score stored signatures with one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hopool.errors import RequestError
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import Job
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array, split_evenly
from hopool.models.model import Model, load_cached_model, save_model
from hopool.models.predictor import Predictor
from hopool.stages.context import LabelledRun
from hopool.stages.prepare import PreparedEncoder
from hopool.stages.stream import SAMPLE_ROWS, sample_examples, train_by_streaming
from hopool.stages.train import Examples, train_exactly, uses_exact_solver, write_prototypes
from hopool.stages.views import Views
from hopool.store.matrix import RowSelection

HELD_OUT_FILE = "held_out.npz"  # in a final model's directory: scores of its labelled rows, in the store's order


def train_model(
    run: LabelledRun, prepared: PreparedEncoder, job: Job, examples: Examples, labelled: Views, is_final: bool
) -> Location:
    """Return the directory of the model that the classifier settings of `job` give, training it if necessary.

    A final model also has prototypes and held-out scores. `labelled` holds the views of the labelled examples.
    """
    classes, targets = run.labels.classes, examples.targets
    training_key = compute_training_key(classes, examples.row_hashes, targets, targets.is_multi_label)
    if not examples.is_labelled.all():
        training_key = compute_fingerprint("self_training", training_key, examples.is_labelled)
    directory = run.directory / "models" / compute_model_key(prepared, job, training_key)
    if _is_model_valid(directory, is_final):
        return directory
    train = train_exactly if uses_exact_solver(job, len(examples)) else train_by_streaming
    head, training, held_out_scores = train(job, examples, run.context, run.cache, directory)
    novelty_scale = None
    if is_final:
        rows = sample_examples(examples.labelled, SAMPLE_ROWS, job.seed)
        if held_out_scores is None:
            held_out_scores = _score_with_sample(run, prepared, job, examples, rows, run.cache / directory.name)
        (directory / HELD_OUT_FILE).write_arrays({"scores": held_out_scores.astype(np.float32)})
        novelty_scale = write_prototypes(job, examples.labelled.take_subset(rows), run.context, run.cache, directory)
    trained_on = np.unique(run.source.digests[labelled.images])
    if not run.is_indexed:  # An index's vocabulary precedes every label, so its images can still be test images.
        trained_on = np.union1d(trained_on, prepared.seen_digests)
    prepared.copy_projection(directory)
    predictor = Predictor(prepared.job, directory, classes, head, novelty_scale)
    save_model(directory, prepared.encoder, trained_on, predictor, training)
    load_cached_model.cache_clear()  # The directory may have held this model without its prototypes.
    (run.cache / directory.name).remove_tree()
    return directory


def _score_with_sample(
    run: LabelledRun, prepared: PreparedEncoder, job: Job, examples: Examples, sample: Array, scratch: Location
) -> Array:
    """Return held-out scores of rows that are too many to cross-validate, from an exact model of the rows `sample`."""
    head, training, sample_scores = train_exactly(job, examples.take_rows(sample), run.context, run.cache, scratch)
    predictor = Predictor(prepared.job, scratch, run.labels.classes, head)
    save_model(scratch, prepared.encoder, np.zeros(0, np.uint64), predictor, training)
    scores, others = np.empty(examples.targets.values.shape, np.float32), np.delete(np.arange(len(examples)), sample)
    scores[sample], scores[others] = sample_scores, score_stored_rows(run.context, scratch, examples.rows[others])
    return scores


def compute_training_key(classes: list[str], row_hashes: Array, targets: Targets, extra: Any) -> str:
    """Return a fingerprint of training rows and their labels."""
    matrix = targets.values
    return compute_fingerprint(
        "model", row_hashes, classes, matrix.indptr, matrix.indices, matrix.data, targets.groups, extra
    )


def compute_model_key(prepared: PreparedEncoder, job: Job, training_key: str) -> str:
    settings = job.classifier, job.late_weights, job.metrics, job.seed
    return compute_fingerprint("model", prepared.encoder.fingerprint, training_key, settings)


def _is_model_valid(directory: Location, is_final: bool) -> bool:
    try:
        model = Model(directory)
        predictor = model.require_predictor()
    except RequestError:
        return False
    if is_final and not (predictor.prototypes and (directory / HELD_OUT_FILE).read_arrays()):
        return False
    return all(item.matrix.is_valid() for item in (predictor.basis, predictor.prototypes, model.compactor) if item)


def score_stored_rows(
    context: ExecutionContext, model: Location, rows: RowSelection, reduce: Callable[[Array], Array] = np.asarray
) -> Array:
    """Return `reduce` of the scores of `rows`. Each task applies it, so it can keep a large result off the driver."""
    spans = split_evenly(len(rows), int(np.clip(len(rows) // 8, 64, 2048)))
    tasks = (partial(_score_rows, model, rows[span], reduce) for span in spans)
    if not spans:
        return reduce(np.empty((0, len(load_cached_model(model, model.name).classes)), np.float32))
    sizes = [span.stop - span.start for span in spans]
    return np.concatenate(list(context.run_stage("score signatures", tasks, sizes, "images")))


def _score_rows(model: Location, rows: RowSelection, reduce: Callable[[Array], Array]) -> Array:
    return reduce(load_cached_model(model, model.name).require_predictor().score_rows(rows).astype(np.float32))
