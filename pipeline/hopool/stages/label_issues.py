"""Rank a run's labelled rows by how much their held-out scores contradict their labels."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hopool.methods.classifiers.label_issues import score_label_issues
from hopool.methods.numerics.arrays import Array, split_range
from hopool.models.model import load_cached_model
from hopool.stages.context import LabelledRun
from hopool.stages.fit import FittedSplit
from hopool.stages.models import HELD_OUT_FILE
from hopool.store.exports import join_class_names, write_tables
from hopool.store.signatures import BOX_EDGES

MAX_BATCH_VALUES = 2**22


@dataclass(frozen=True)
class LabelIssues:
    """Label rows, likeliest error first."""

    rows: Array
    scores: Array  # positive where the held-out prediction differs from the label
    predictions: pa.Array


def find_label_issues(run: LabelledRun, fitted: FittedSplit) -> LabelIssues:
    """Rank the final model's training rows by their cross-validation scores, and any other test rows by theirs."""
    head = load_cached_model(fitted.final_model, fitted.final_model.name).require_predictor().head
    held_out_scores = (fitted.final_model / HELD_OUT_FILE).require_arrays()["scores"]
    rows, firsts = np.unique(np.append(fitted.trained_rows, fitted.split.test), return_index=True)
    class_scores = np.concatenate([held_out_scores, fitted.scores])
    scores, predictions = [], []
    for span in split_range(0, len(rows), MAX_BATCH_VALUES // len(run.labels.classes)):
        batch = class_scores[firsts[span]]
        scores.append(score_label_issues(head, batch, run.targets.take_rows(rows[span]).dense))
        if head.is_regression:
            predictions.append(pa.array(batch[:, 0]))
        else:
            predictions.append(join_class_names(head.decide_classes(batch), run.labels.classes))
    order = np.argsort(-np.concatenate(scores), kind="stable")
    return LabelIssues(rows[order], np.concatenate(scores)[order], pa.concat_arrays(predictions).take(order))


def write_label_issues(run: LabelledRun, issues: LabelIssues) -> None:
    labels, file = run.labels, run.directory / "label_issues.csv"

    def build_table(span: slice) -> pa.Table:
        rows = issues.rows[span]
        columns = {
            "id": run.source.ids.take(labels.images[rows]),
            "label": run.build_label_column(rows),
            "prediction": issues.predictions[span],
            "score": issues.scores[span].astype(np.float32),
        }
        edges = {} if labels.boxes is None else dict(zip(BOX_EDGES, labels.boxes[rows].T.copy(), strict=True))
        return pa.table(columns | edges)

    spans = split_range(0, len(issues.rows), MAX_BATCH_VALUES // len(labels.classes))
    with file.open_atomic() as stream:
        write_tables(stream, file.name, map(build_table, spans))
