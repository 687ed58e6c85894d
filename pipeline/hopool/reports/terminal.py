"""The results of commands as text for a terminal."""

__lazy_modules__ = ["hopool.methods.classifiers.metrics", "hopool.models.runs"]

import json
from collections.abc import Callable, Iterable
from typing import Any

from hopool.job.settings import format_size
from hopool.methods.classifiers.metrics import format_headline_metrics
from hopool.models.results import DuplicateCounts, EncodeCounts, Metrics, Plan, Suggestions
from hopool.models.runs import Run


def format_metrics(metrics: Any) -> str:
    return ", ".join(f"{label} {value}" for label, value in format_headline_metrics(metrics))


def format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_run(run: Run, report_file: str | None = None) -> list[str]:
    metrics = run.metrics
    counts = f"{metrics['n_train']:,} training, {metrics['n_test']:,} test, {metrics['n_failed']:,} failed"
    return [
        format_metrics(metrics),
        f"{metrics['protocol']}; {counts}",
        f"report: {report_file or run.folder / 'report.html'}",
        f"model:  {run.location}",
    ]


def format_counts(counts: EncodeCounts) -> list[str]:
    labels = {"n_encoded": "new or changed", "n_deleted": "deleted", "n_failed": "failed"}
    labels |= {
        key: label for key, label in {"n_blank": "blank", "n_trained_on": "seen in training"}.items() if counts.get(key)
    }
    details = ", ".join(f"{counts.get(key):,} {label}" for key, label in labels.items())
    lines = [f"{counts['n_images']:,} images: {details}"]
    remarks = {"n_novel": "unlike anything that the model was trained on", "n_undecided": "left undecided"}
    return lines + [f"{text}: {counts.get(key):,}" for key, text in remarks.items() if key in counts]


def format_evaluation(metrics: Metrics) -> list[str]:
    counts = f"{metrics['n_test']:,} test, {metrics['n_failed']:,} failed"
    return [format_metrics(metrics), f"{counts}, {metrics['n_overlapping']:,} left out as seen in training"]


def format_matches(rows: list[dict[str, Any]]) -> list[str]:
    return format_table([[f"{row['similarity']:.4f}", *map(str, list(row.values())[:-1])] for row in rows])


def format_duplicates(counts: DuplicateCounts) -> list[str]:
    return [
        "{n_duplicates:,} of {n_images:,} images are in {n_groups:,} groups; {n_failed:,} failed".format_map(counts)
    ]


def format_suggestions(suggestions: Suggestions) -> list[str]:
    return [f"{len(suggestions['ids']):,} images to label: open {suggestions['page']}"]


def format_plan(plan: Plan) -> list[str]:
    compact_choices = [f"at most {format_size(size)} with {keys}" for keys, size in plan["compact_choices"].items()]
    rows = {
        "images": f"{plan['n_images']:,}: {plan['n_labelled']:,} labelled, {plan['n_train']:,} training rows",
        "signature": f"{plan['signature_length']:,} values, {format_size(4 * plan['signature_length'])}",
        "disk": format_size(plan["disk_bytes"]),
        "compact": f"\n{'':<12}".join(compact_choices),
        "memory": f"{format_size(plan['worker_bytes'])} per worker, {format_size(plan['driver_bytes'])} for the driver",
        "solver": plan["solver"],
        "time": f"{1000 * plan['seconds_per_image']:,.1f} ms per image, {plan['core_hours']:,.2f} core-hours in total",
    }
    return [f"{name:<12}{text}" for name, text in rows.items()]


RESULT_FORMATTERS: dict[str, Callable[[Any], Iterable[str]]] = {
    "predict": format_counts,
    "encode": format_counts,
    "index": format_counts,
    "evaluate": format_evaluation,
    "search": format_matches,
    "duplicates": format_duplicates,
    "suggest": format_suggestions,
    "inspect": list,
}


def format_result(command_name: str, result: Any) -> list[str]:
    """Format the result in a stored status. A command without an entry in `RESULT_FORMATTERS` gives JSON."""
    formatter = RESULT_FORMATTERS.get(command_name)
    return list(formatter(result)) if formatter else [json.dumps(result)]
