"""One split, from its rows to a saved model and the scores of its test images."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from hopool.data.splits import SplitIndices, check_trainable
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array
from hopool.models.model import Model, load_cached_model
from hopool.stages.context import LabelledRun
from hopool.stages.encode import EncodedRows, encode_views, retry_after_repair
from hopool.stages.models import score_stored_rows, train_model
from hopool.stages.pool import Pool, select_pool
from hopool.stages.prepare import PreparedEncoder
from hopool.stages.sampling import compute_shuffle_keys
from hopool.stages.shards import EncoderReference
from hopool.stages.train import Examples
from hopool.stages.views import Views
from hopool.store.exports import Problem


@dataclass(frozen=True)
class FittedSplit:
    job: Job  # with its adaptive settings resolved
    model: Location  # trained on the split's training rows
    final_model: Location  # the one to keep: the same, or one that is trained on the test rows too
    store: Location
    split: SplitIndices  # without failed and blank rows
    scores: Array  # (n_test, n_classes)
    trained_rows: Array  # the label row of each of the final model's held-out scores
    problems: list[Problem]
    n_encoded: int

    def load_model(self) -> Model:
        return load_cached_model(self.model, self.model.name)


@dataclass(frozen=True)
class StoreRows:
    """Labelled rows, any mirror images of them and unlabelled images, in the order in which a new store holds them."""

    label_rows: Array  # -1 for an unlabelled image
    is_train: Array
    views: Views

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(self.label_rows[rows], self.is_train[rows], self.views[rows])

    def append_pool(self, pool: Pool) -> Self:
        label_rows = np.append(self.label_rows, np.full(len(pool.images), -1))
        views = self.views.concatenate(Views.from_images(pool.images))
        return type(self)(label_rows, np.append(self.is_train, pool.is_independent), views)

    @property
    def labelled(self) -> Self:
        return self[self.label_rows >= 0]


def order_store_rows(run: LabelledRun, train: Array, others: Array, flip: bool) -> StoreRows:
    """Training rows come first, so that training reads few shards. They are shuffled, so that any shard is a sample."""
    label_rows = np.concatenate([train, train, others] if flip else [train, others])
    is_train = np.arange(len(label_rows)) < len(label_rows) - len(others)
    views = replace(run.views[label_rows], flips=is_train & (np.arange(len(label_rows)) >= len(train)))
    sort_keys = compute_shuffle_keys(run.source, views.images)
    return StoreRows(label_rows, is_train, views)[np.lexsort((views.images, sort_keys, ~is_train))]


def select_examples(
    run: LabelledRun, prepared: PreparedEncoder, encoded: EncodedRows, stored: StoreRows, indices: Array
) -> Examples:
    """Return the rows of `stored` at `indices`, which `encoded.find_usable` gave."""
    rows = stored[indices]
    check_trainable(run.labels, rows.labelled.label_rows)
    is_in_projection = np.isin(run.source.digests[rows.views.images], prepared.projection_digests)
    targets, is_labelled = run.targets.take_rows(rows.label_rows), rows.label_rows >= 0
    if not is_labelled.all():
        targets = replace(
            targets, values=sparse.diags(is_labelled, dtype=targets.values.dtype).tocsr() @ targets.values
        )
    row_hashes = run.source.hash_rows(rows.views)
    return Examples(encoded.select_rows(indices), row_hashes, targets, is_in_projection, is_labelled)


def refits_on_all_rows(run: LabelledRun) -> bool:
    """Return whether the test set serves only to estimate the score, so that the saved model should learn from it."""
    return run.has_default_split and run.job.signatures.keep_test


def fit_split(run: LabelledRun, prepared: PreparedEncoder, split: SplitIndices, refit: bool = False) -> FittedSplit:
    """Encode, train and test. With `refit`, then train the final model on every row, with the same hyperparameters."""
    others = split.test if prepared.job.signatures.keep_test else split.test[:0]
    if refit:
        others = np.setdiff1d(np.arange(len(run.groups)), split.train)
    stored = order_store_rows(run, split.train, others, prepared.job.train.flip)
    stored = stored.append_pool(select_pool(run, prepared, split.test, len(stored.views), refit))
    encode = partial(encode_views, prepared.store, prepared.reference, run.source, stored.views)
    return retry_after_repair(encode, partial(_train_and_test, run, prepared, split, stored, refit and len(others) > 0))


def _train_and_test(
    run: LabelledRun,
    prepared: PreparedEncoder,
    split: SplitIndices,
    stored: StoreRows,
    refit: bool,
    encoded: EncodedRows,
) -> FittedSplit:
    train, usable = encoded.find_usable(stored.is_train), encoded.find_usable()
    examples = select_examples(run, prepared, encoded, stored, train)
    all_examples = select_examples(run, prepared, encoded, stored, usable) if refit else None
    trained = stored[usable if refit else train].labelled
    model = final_model = train_model(
        run, prepared, prepared.job, replace(examples, superset=all_examples), stored[train].labelled.views, not refit
    )
    if all_examples:
        training = load_cached_model(model, model.name).description["training"]
        final_model = train_model(
            run, prepared, _fix_hyperparameters(prepared.job, training), all_examples, trained.views, True
        )
    problems, n_encoded = encoded.problems, encoded.n_encoded
    if prepared.job.signatures.keep_test or not len(split.test):
        test = encoded.find_usable(np.isin(stored.label_rows, split.test))
        test_rows = stored.label_rows[test]
        key = compute_fingerprint("model", model.name, run.source.hash_rows(stored.views[test]))
        scores = (run.cache / f"scores-{key}.npz").load_or_compute_arrays(
            lambda: {"scores": score_stored_rows(run.context, model, encoded.select_rows(test))}
        )["scores"]
    else:
        reference = EncoderReference(prepared.job, model, model.name, len(run.labels.classes))
        encode = partial(
            encode_views, run.cache / f"scores-{model.name}.zarr", reference, run.source, run.views[split.test]
        )
        scored, scores = retry_after_repair(encode, lambda scored: (scored, scored.read_values(scored.find_usable())))
        test_rows = split.test[scored.find_usable()]
        problems, n_encoded = problems + scored.problems, n_encoded + scored.n_encoded
    split = replace(split, train=np.unique(stored[train].labelled.label_rows), test=np.sort(test_rows))
    scores = scores[np.argsort(test_rows)]
    return FittedSplit(
        prepared.job, model, final_model, prepared.store, split, scores, trained.label_rows, problems, n_encoded
    )


def _fix_hyperparameters(job: Job, training: dict[str, Any]) -> Job:
    """Return the job with the penalty and late weights that cross-validation chose."""
    classifier = job.classifier.model_copy(update={"penalty": training["penalty"]})
    weights = training.get("late_weights", {})
    late = {name: part.model_copy(update={"weight": weights.get(name)}) for name, part in job.late.items()}
    return job.model_copy(update={"classifier": classifier, "late": late})
