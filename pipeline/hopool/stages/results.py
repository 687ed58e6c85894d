"""Write a run's results: metrics, predictions, the list of problems and the report."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hopool.methods.classifiers.calibration import compute_precision_curve
from hopool.methods.classifiers.metrics import (
    compute_metrics,
    compute_split_interval,
    compute_test_intervals,
    index_by_class,
    select_headline_metrics,
)
from hopool.methods.classifiers.regression import PREDICTION_COLUMNS
from hopool.methods.numerics.arrays import Array, split_range
from hopool.models.model import Model, load_cached_model
from hopool.reports.pages import render_run_report
from hopool.stages.context import LabelledRun
from hopool.stages.fit import FittedSplit
from hopool.stages.illustrate import build_report_cards
from hopool.stages.label_issues import find_label_issues, write_label_issues
from hopool.stages.overlap import save_training_images
from hopool.stages.suggestions import CHOSEN, CHOSEN_CAVEAT, RANDOM, record_labelled_ids
from hopool.store.directories import OutputDirectory
from hopool.store.exports import build_score_table, count_problems, join_class_names, report_problems, write_tables
from hopool.store.signatures import BOX_EDGES

MAX_TABLE_VALUES = 2**22  # in one batch of a table of scores


def write_results(run: LabelledRun, fits: Sequence[FittedSplit]) -> dict[str, Any]:
    """Write the result files, make the saved model current, and return the headline metrics."""
    directory, context = run.directory, run.context
    saved = fits[-1 if run.job.split.folds else 0]
    tested = [fitted for fitted in fits if len(fitted.split.test)]
    problems = sorted({problem for fitted in fits for problem in fitted.problems})
    metrics = _summarize_fits(run, tested, saved) | count_problems(problems)
    metrics["n_encoded"] = sum(fitted.n_encoded for fitted in fits)
    if count := metrics["n_overlapping"]:
        context.add_note(
            f"{count:,} test images are not scored: a near-duplicate or a group of each is in the training set"
        )
    if saved.final_model != saved.model:
        context.add_note("after the test, the saved model was trained on every labelled image")
    final_model, issues = load_cached_model(saved.final_model, saved.final_model.name), find_label_issues(run, saved)
    _add_self_training_note(run, saved.load_model(), final_model)
    cards = build_report_cards(run, (tested or [saved])[0], issues)
    save_training_images(final_model, run.labels, run.near_duplicates)
    with context.track_stage("write results"):
        report_problems(problems, directory / "problems.csv")
        write_label_issues(run, issues)
        record_labelled_ids(directory, run.source.ids.take(np.unique(run.labels.images)))
        for name in ("predictions.csv", "predictions.parquet"):
            with (directory / name).open_atomic() as file:
                write_tables(file, name, _iter_prediction_tables(run, tested or [saved]))
        plotted = tested[: run.job.split.folds or 1] or [saved]  # The folds of one repeat test each row once.
        targets = run.targets.take_rows(np.concatenate([fitted.split.test for fitted in plotted])).dense
        scores = np.concatenate([fitted.scores for fitted in plotted])
        seconds = {stage: round(value, 2) for stage, value in context.progress.stage_seconds.items()}
        details = {"name": directory.name, "problems": problems, "notes": context.notes, "seconds": seconds}
        curve = _compute_tested_curve(run, plotted[0])
        (directory / "report.html").write_bytes(
            render_run_report(saved.job, metrics, scores, targets, curve, **details, **cards)
        )
        if (directory / "sweep.json").get_version():  # It describes an earlier result.
            for suffix in ("csv", "png", "html", "json"):
                (directory / f"sweep.{suffix}").remove_file()
        (directory / "job.json").write_json(saved.job.model_dump(mode="json", exclude_none=True))
        (directory / "metrics.json").write_json(metrics | {"seconds": seconds})
        OutputDirectory(directory, "run").update_marker(
            model=f"models/{saved.final_model.name}",
            signatures=f"signatures/{saved.store.name}",
            source=str(run.source.root),
        )
    return select_headline_metrics(metrics)


def _add_self_training_note(run: LabelledRun, tested: Model, final: Model) -> None:
    names = {tested.location: "the tested model"} | {final.location: "the saved model"}
    for model in (tested, final):
        if outcome := model.description["training"].get("self_training"):
            subject = f"{names[model.location]} {'learnt' if outcome['is_used'] else 'did not learn'}"
            reason = "" if outcome["is_used"] else ", as held-out labelled images showed too little gain"
            run.context.add_note(f"self-training: {subject} from {outcome['n_unlabelled']:,} unlabelled images{reason}")


def _compute_tested_curve(run: LabelledRun, fitted: FittedSplit) -> Array:
    """Return precision against coverage on the test set or, without one, on held-out training rows."""
    head, rows = fitted.load_model().require_predictor().head, fitted.split.test
    if head.is_regression or not len(rows):
        return head.precision_curve
    return compute_precision_curve(head, fitted.scores, run.targets.take_rows(rows))


def compute_test_metrics(run: LabelledRun, fitted: FittedSplit) -> dict[str, Any]:
    targets = run.targets.take_rows(fitted.split.test)
    head = fitted.load_model().require_predictor().head
    return compute_metrics(fitted.scores, targets.dense, targets.is_multi_label, run.job.metrics.ap or "step", head)


def _average_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _summarize_fits(run: LabelledRun, tested: list[FittedSplit], saved: FittedSplit) -> dict[str, Any]:
    """Average the test metrics over the splits. Without test images, use those of cross-validation."""
    training, split = saved.load_model().description["training"], (tested or [saved])[0].split
    results = [compute_test_metrics(run, fitted) for fitted in tested] or [training["cross_validation"]]
    headline = {name: [result[name] for result in results] for name in select_headline_metrics(results[0])}
    metrics: dict[str, Any] = results[0] | {name: _average_defined(values) for name, values in headline.items()}
    metrics |= {"n_train": len(split.train), "n_test": len(split.test), "n_overlapping": split.n_overlapping}
    metrics |= {"protocol": _describe_protocol(run, len(tested)), "n_classes": len(run.labels.classes)}
    scored_rows = np.concatenate([fitted.split.test for fitted in tested]) if tested else split.train
    if n_chosen := np.count_nonzero(run.origins[np.unique(scored_rows)] == CHOSEN):
        metrics["n_chosen"] = int(n_chosen)
        metrics["protocol"] += f"; {CHOSEN_CAVEAT}"
    if len(results) > 1:
        metrics["splits"] = list(map(select_headline_metrics, results))
        metrics["intervals"] = {
            name: compute_split_interval(
                np.array(values), len(split.test) / len(split.train), not run.labels.is_regression
            )
            for name, values in headline.items()
            if None not in values
        }
    else:
        targets = run.targets.take_rows(split.test if tested else split.train)
        metrics["intervals"] = compute_test_intervals(metrics, targets)
    per_class = {
        key: list(map(_average_defined, zip(*(result["per_class"][key] for result in results), strict=True)))
        for key in results[0]["per_class"]
    }
    metrics["per_class"] = index_by_class(per_class, run.labels.classes)
    metrics["training"] = training | {"cross_validation": select_headline_metrics(training["cross_validation"])}
    return metrics


def _describe_protocol(run: LabelledRun, n_splits: int) -> str:
    split, origin = run.job.split, " from the given split" if run.is_split_given else ""
    stratum = "each range of values" if run.labels.is_regression else "each class"
    if not n_splits:
        return "no test images: cross-validation on the training images, which is optimistic as it chose the penalty"
    if split.folds:
        phrases = [f"{split.folds}-fold cross-validation"]
    elif split.train_per_class:
        phrases = [f"{split.train_per_class} training images a class{origin}"]
    elif split.test_per_class:
        phrases = [f"{split.test_per_class} test images a class{origin}"]
    elif run.has_default_split and run.origins.any():
        phrases = [
            "the random sample that suggest drew"
            if (run.origins == RANDOM).any()
            else "images held out that suggest did not choose"
        ]
    else:
        phrases = ["the given split" if origin else f"{split.test_fraction:.0%} of {stratum} held out"]
    if run.labels.groups is not None and (run.labels.groups >= 0).any():
        phrases.append("groups kept together")
    if run.is_indexed:
        phrases.append("encoder fitted on all images before any label")
    phrases.append(f"seed {run.job.seed}")
    if n_splits > 1:
        phrases.append(f"mean of {n_splits} splits")
    return ", ".join(phrases)


def _iter_prediction_tables(run: LabelledRun, fits: list[FittedSplit]) -> Iterator[pa.Table]:
    labels = run.labels
    for split_index, fitted in enumerate(fits):
        head = fitted.load_model().require_predictor().head
        for span in split_range(0, len(fitted.scores), MAX_TABLE_VALUES // len(labels.classes)) or [slice(0)]:
            rows, scores = fitted.split.test[span], fitted.scores[span]
            columns = {"id": run.source.ids.take(labels.images[rows])}
            if labels.boxes is not None:
                columns |= dict(zip(BOX_EDGES, labels.boxes[rows].T.copy(), strict=True))
            if len(fits) > 1:
                columns["split"] = np.full(len(rows), split_index)
            columns["label"] = run.build_label_column(rows)
            if head.is_regression:
                yield build_score_table(columns, head.add_interval(scores), PREDICTION_COLUMNS)
                continue
            columns["prediction"] = join_class_names(head.decide_classes(scores), labels.classes)
            yield build_score_table(columns, scores, labels.classes)
