"""`hopool evaluate`: measure a saved model on labelled images that it has not seen."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hopool.data.labels.tables import format_list
from hopool.data.splits import TEST, find_split_groups, get_given_assignments
from hopool.errors import RequestError
from hopool.execution.context import ExecutionContext
from hopool.job.loading import override_job
from hopool.job.settings import Job
from hopool.methods.classifiers.metrics import compute_metrics, compute_test_intervals, index_by_class
from hopool.methods.classifiers.targets import Targets, to_dense_targets
from hopool.models.results import Metrics
from hopool.models.runs import get_run_directory
from hopool.stages.encode import retry_after_repair
from hopool.stages.overlap import find_overlapping_rows
from hopool.stages.request import SourceListing, list_labelled_source
from hopool.stages.scoring import ScoringCommand, open_scorer
from hopool.stages.suggestions import CHOSEN, CHOSEN_CAVEAT, find_origins, read_suggestions
from hopool.stages.views import Views
from hopool.store.exports import count_problems, report_problems


@dataclass(frozen=True)
class EvaluateCommand(ScoringCommand[SourceListing, Metrics]):
    name = "evaluate"
    job: Job  # the model's, with the request's data, split and metrics settings

    def validate(self) -> SourceListing:
        self.model.require_predictor()
        self.model.check_can_encode()
        return list_labelled_source(self._label_job, self.source)

    @property
    def _label_job(self) -> Job:
        """The job with the model's task, which a few test labels may not show."""
        task = "regression" if self.model.require_predictor().head.is_regression else "classification"
        if self.job.data.task not in (None, task):
            raise RequestError(f"data.task = {self.job.data.task}, but the model was trained for {task}")
        return override_job(self.job, {"data.task": task})

    def is_small(self, inputs: SourceListing) -> bool:
        return inputs.listing.is_quick_to_encode

    def execute(self, inputs: SourceListing, context: ExecutionContext) -> Metrics:
        model, head = self.model, self.model.require_predictor().head
        with open_scorer(model, inputs.listing, self.job.data, context) as scorer:
            labels = inputs.get_labels(scorer.source, self._label_job)
            for note in (*labels.summary, *labels.notes):
                context.add_note(note)
            columns = [0] if head.is_regression else _find_class_columns(labels.classes, model.classes)
            if labels.multi_label and not head.is_multi_label:
                raise RequestError("the model gives each image one class, but the labels give some none or several")
            given = get_given_assignments(labels, self.job.split)
            rows = np.arange(len(labels.images)) if given is None else np.flatnonzero(given == TEST)
            identical_only = not self.job.split.group_near_duplicates
            is_overlapping = find_overlapping_rows(model, scorer.source, labels, rows, identical_only)
            if is_overlapping.all():
                raise RequestError(
                    f"the model was trained on all {len(rows):,} test images, their near-duplicates or their groups"
                )
            rows = rows[~is_overlapping]
            score_images = partial(scorer.score_views, Views.from_images(labels.images, labels.boxes)[rows])
            encoded, scores = retry_after_repair(
                score_images, lambda rows: (rows, rows.read_values(rows.find_usable())[:, : len(model.classes)])
            )
        report_problems(encoded.problems, None)
        if not len(rows := rows[encoded.find_usable()]):
            raise RequestError("every test image is blank or failed")
        dense = np.full(scores.shape, 0 if head.is_multi_label else -1, float if head.is_regression else np.int8)
        dense[:, columns] = to_dense_targets(labels.matrix[rows])
        metrics: Any = compute_metrics(scores, dense, head.is_multi_label, self.job.metrics.ap or labels.ap, head)
        groups = find_split_groups(labels, scorer.source.digests[labels.images])
        metrics["intervals"] = compute_test_intervals(metrics, Targets.from_dense(head.task, dense, groups[rows]))
        metrics["per_class"] = index_by_class(metrics["per_class"], model.classes)
        counts = {"n_test": len(rows), "n_overlapping": int(is_overlapping.sum()), "n_classes": len(model.classes)}
        if run_directory := get_run_directory(model):
            source, images = scorer.source, labels.images[rows]
            origins = find_origins(read_suggestions(run_directory), source.ids.take(images), source.digests[images])
            if n_chosen := np.count_nonzero(origins == CHOSEN):
                counts["n_chosen"] = int(n_chosen)
                context.add_note(CHOSEN_CAVEAT)
        return metrics | counts | count_problems(encoded.problems)


def _find_class_columns(names: list[str], classes: list[str]) -> list[int]:
    """Return each name's index in `classes`. An exact match comes before one that ignores case."""
    columns = {name.casefold(): index for index, name in enumerate(classes)}
    columns |= {name: index for index, name in enumerate(classes)}
    if unknown := [name for name in names if name not in columns and name.casefold() not in columns]:
        raise RequestError(
            f"the model has no class {format_list(map(repr, unknown))}; it has {format_list(map(repr, classes))}"
        )
    return [columns[name if name in columns else name.casefold()] for name in names]
