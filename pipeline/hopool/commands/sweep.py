"""`hopool sweep`: compare a grid of settings on training images, and score the test images once, with the best."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched
from typing import Any, Self

import numpy as np

from hopool.data.splits import SplitIndices, get_validation_mask
from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor
from hopool.execution.runner import Command
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint, get_pixel_settings
from hopool.job.sweeps import Candidate, format_values
from hopool.methods.classifiers.metrics import compute_metrics, select_headline_metrics
from hopool.methods.classifiers.selection import cross_validate
from hopool.methods.numerics.arrays import Array
from hopool.reports.sweeps import write_sweep
from hopool.stages.capacity import check_disk_space, estimate_min_worker_bytes
from hopool.stages.context import LabelledRun
from hopool.stages.encode import EncodedRows, apply_updates, plan_updates, retry_after_repair
from hopool.stages.fit import (
    StoreRows,
    fit_split,
    order_store_rows,
    refits_on_all_rows,
    select_examples,
)
from hopool.stages.models import compute_model_key, compute_training_key
from hopool.stages.prepare import PreparedEncoder, prepare_encoder
from hopool.stages.request import RunRequest, SourceListing, open_run, prepare_detached_request, validate_request
from hopool.stages.results import compute_test_metrics, write_results
from hopool.stages.split import iter_splits
from hopool.stages.stream import SAMPLE_ROWS, sample_examples
from hopool.stages.train import load_kernel_sums, uses_exact_solver
from hopool.store.directories import OutputDirectory

MAX_ENCODERS_PER_TASK = 32


@dataclass(frozen=True)
class SweepCommand(Command[list[SourceListing], dict[str, Any]]):
    """Candidates are compared only within a protocol. The run keeps the result of the first protocol."""

    name = "sweep"
    request: RunRequest
    candidates: Sequence[Candidate]

    @property
    def output_directory(self) -> OutputDirectory:
        return self.request.output_directory

    def _group_by_protocol(self) -> list[list[Candidate]]:
        protocols = defaultdict(list)
        for candidate in self.candidates:
            protocols[candidate.protocol].append(candidate)
        return list(protocols.values())

    def validate(self) -> list[SourceListing]:
        return [validate_request(replace(self.request, job=group[0].job)) for group in self._group_by_protocol()]

    def execute(self, inputs: list[SourceListing], context: ExecutionContext) -> dict[str, Any]:
        context.executor.min_worker_bytes = max(estimate_min_worker_bytes(item.job) for item in self.candidates)
        protocols = list(zip(self._group_by_protocol(), inputs, strict=True))
        rows: list[dict[str, Any]] = []
        for candidates, listing in reversed(protocols):
            run = open_run(replace(self.request, job=candidates[0].job), listing, context)
            rows = _select_and_test(run, candidates) + rows
        write_sweep(self.request.directory, rows, list(self.candidates[0].values))
        return {"chosen": next(row for row in rows if row["chosen"])}

    def prepare_detached(self, inputs: list[SourceListing], executor: Executor) -> Self:
        """A request has one label file, so it is copied only if every protocol reads the same."""
        requests = [prepare_detached_request(self.request, listing, executor) for listing in inputs]
        return replace(self, request=requests[0]) if len({request.label_files for request in requests}) == 1 else self


def _select_and_test(run: LabelledRun, candidates: list[Candidate]) -> list[dict[str, Any]]:
    """Return the sweep's rows. Each split selects separately, as its test images are other splits' training images."""
    jobs = [candidate.job.model_copy(update={"metrics": run.job.metrics}) for candidate in candidates]
    fits, rows = [], []
    for split_index, (key, split) in enumerate(iter_splits(run)):
        training = run.select_training_set(key, split)
        encoders = [prepare_encoder(run, job, training) for job in jobs]
        results, n_encoded = _run_trials(run, encoders, split)
        best = max(range(len(results)), key=lambda index: round(results[index]["merit"], 9))
        run.context.add_note(f"chosen of {len(results)} settings: {format_values(candidates[best].values)}")
        fitted = fit_split(run, encoders[best], split, refit=split_index == 0 and refits_on_all_rows(run))
        fits.append(replace(fitted, n_encoded=fitted.n_encoded + n_encoded))
        test_metrics = select_headline_metrics(compute_test_metrics(run, fitted)) if len(fitted.scores) else {}
        for index, (candidate, result) in enumerate(zip(candidates, results, strict=True)):
            test_columns = {f"test_{name}": value if index == best else None for name, value in test_metrics.items()}
            rows.append(candidate.values | {"split": split_index, "chosen": index == best} | result | test_columns)
    write_results(run, fits)
    return rows


@dataclass(frozen=True)
class Trial:
    """One candidate on one split's training rows. `file` caches its result."""

    prepared: PreparedEncoder
    stored: StoreRows
    file: Location


def _run_trials(
    run: LabelledRun, encoders: list[PreparedEncoder], split: SplitIndices
) -> tuple[list[dict[str, Any]], int]:
    """Return each encoder's result, and the number of images that were encoded."""
    is_validation = get_validation_mask(run.labels, split.train)

    @cache
    def order_training_rows(flip: bool) -> tuple[StoreRows, str]:
        stored = order_store_rows(run, split.train, split.test[:0], flip)
        row_hashes, targets = run.source.hash_rows(stored.views), run.targets.take_rows(stored.label_rows)
        return stored, compute_training_key(run.labels.classes, row_hashes, targets, is_validation[stored.label_rows])

    trials = []
    pending: dict[tuple[str, bool], dict[Location, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for prepared in encoders:
        job = prepared.job
        stored, training_key = order_training_rows(job.train.flip)
        trial = Trial(prepared, stored, run.cache / f"trial-{compute_model_key(prepared, job, training_key)}.json")
        trials.append(trial)
        if "merit" not in (trial.file.read_json() or {}):
            pixel_key = compute_fingerprint("descriptors", get_pixel_settings(job))
            pending[pixel_key, job.train.flip][prepared.store].append(trial)
    batches = (batch for stores in pending.values() for batch in batched(stores.values(), MAX_ENCODERS_PER_TASK))
    n_encoded = sum(_run_trial_batch(run, batch, is_validation) for batch in batches)
    return [trial.file.read_json() for trial in trials], n_encoded


def _run_trial_batch(run: LabelledRun, batch: Sequence[list[Trial]], is_validation: Array) -> int:
    """The trials of each list share a store, and one pass over the images fills all the stores."""
    encoders, views = [trials[0].prepared for trials in batch], batch[0][0].stored.views
    if new_jobs := [prepared.job for prepared in encoders if not prepared.store.list_children()]:
        check_disk_space(new_jobs, run.directory, len(views))

    def encode_stores(verify: bool = False) -> list[EncodedRows]:
        references = {prepared.store: prepared.reference for prepared in encoders}
        return apply_updates(plan_updates(references, run.source, views, verify))

    def evaluate_trials(stores: list[EncodedRows]) -> int:
        for trials, encoded in zip(batch, stores, strict=True):
            for trial in trials:
                trial.file.write_json(_evaluate_trial(run, trial, encoded, is_validation))
        return max(encoded.n_encoded for encoded in stores)

    return retry_after_repair(encode_stores, evaluate_trials)


def _evaluate_trial(run: LabelledRun, trial: Trial, encoded: EncodedRows, is_validation: Array) -> dict[str, Any]:
    """With too many rows for the exact solver, candidates are compared on a sample, as penalties are."""
    job, indices = trial.prepared.job, encoded.find_usable()
    examples = select_examples(run, trial.prepared, encoded, trial.stored, indices)
    if not uses_exact_solver(job, len(examples)):
        sample = sample_examples(examples, 2 * SAMPLE_ROWS, job.seed)
        examples, indices = examples.take_rows(sample), indices[sample]
    sums, targets = load_kernel_sums(job, examples, run.context, run.cache), examples.targets
    is_held_out = np.isin(targets.groups, targets.groups[is_validation[trial.stored.label_rows[indices]]])
    has_validation_set = 0 < is_held_out.sum() < len(examples)
    folds = np.where(is_held_out, 0, -1) if has_validation_set else None
    with run.context.track_stage("cross-validate"):
        mask = True if has_validation_set else examples.validation_mask
        selection = cross_validate(job.classifier, sums, targets, job.late_weights, job.seed, mask, folds)
    rows = is_held_out if has_validation_set else slice(None)
    scores, ap = selection.held_out_scores[rows], job.metrics.ap or "step"
    return {
        "signature_length": job.n_features,
        "ms_per_image": round(1000 * encoded.seconds_per_image, 2),
        "penalty": selection.penalty,
        "judged_on": "validation" if has_validation_set else "cross-validation",
        "merit": selection.validation_score,
        **select_headline_metrics(compute_metrics(scores, targets.dense[rows], targets.is_multi_label, ap)),
    }
