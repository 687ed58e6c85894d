"""Render HTML pages. Every value is escaped, and a page loads no external resource."""

__lazy_modules__ = ["hopool.reports.plots", "jinja2"]

from collections import Counter
from typing import Any

import jinja2

from hopool.job.settings import Job
from hopool.methods.classifiers.metrics import format_headline_metrics
from hopool.methods.numerics.arrays import Array
from hopool.reports.pictures import make_data_url
from hopool.reports.plots import plot_confusion_matrix, plot_precision_recall, plot_predictions
from hopool.reports.settings import format_user_settings, list_chosen_settings, list_signature_parts
from hopool.version import __version__

MAX_TABLE_ROWS = 200
MAX_CONFUSIONS = 10
PRECISIONS = (0.8, 0.9, 0.95, 0.99)
# These bytes identify a page that hopool wrote, and may therefore overwrite.
PAGE_MARKERS = {"contact sheet": b"<title>Images of ", "report": b"<title>Result of "}


def render_page(template: str, **values: Any) -> bytes:
    """Render the file `template` of the templates directory with `values`, as UTF-8."""
    loader = jinja2.PackageLoader("hopool.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = lambda value: "n/a" if value is None else f"{value:.1%}"
    environment.filters["count"] = lambda value: f"{value:,.0f}"
    return environment.get_template(template).render(version=__version__, max_rows=MAX_TABLE_ROWS, **values).encode()


def render_run_report(
    job: Job, metrics: dict[str, Any], scores: Array, targets: Array, precision_curve: Array, **values: Any
) -> bytes:
    """Render report.html from the adapted `job` and the test set's `scores` and `targets`, each (images, classes).

    `values` are the template's other variables: name, notes, problems, seconds and the sections of cards.
    """
    classes = list(metrics["per_class"])
    chart = None
    confusions = []
    if len(scores) and "accuracy" in metrics:
        labels, predictions = targets.argmax(axis=1), scores.argmax(axis=1)
        chart = plot_confusion_matrix(labels, predictions, classes)
        confusions = _count_confusions(labels, predictions, classes)
    elif len(scores) and "rmse" in metrics:
        chart = plot_predictions(targets[:, 0], scores[:, 0], classes[0])
    elif len(scores):
        chart = plot_precision_recall(scores, targets, classes)
    ranked_classes = sorted(
        metrics["per_class"].items(),
        key=lambda row: (row[1].get("ap") is None, row[1].get("accuracy") or 0, row[1].get("ap") or 0),
    )
    return render_page(
        "run.html",
        metrics=metrics,
        headline_metrics=format_headline_metrics(metrics),
        chart=chart and make_data_url(chart, "png"),
        confusions=confusions,
        precision_curve=precision_curve.tolist(),
        coverages={level: precision_curve[precision_curve[:, 2] >= level, 1].max(initial=0) for level in PRECISIONS},
        ranked_classes=ranked_classes,
        job=job,
        user_settings=format_user_settings(job),
        chosen_settings=list_chosen_settings(job, metrics["training"]),
        parts=list_signature_parts(job, metrics["training"]),
        **values,
    )


def _count_confusions(labels: Array, predictions: Array, classes: list[str]) -> list[tuple[str, str, int]]:
    is_error = labels != predictions
    counts = Counter(zip(labels[is_error].tolist(), predictions[is_error].tolist(), strict=True))
    return [
        (classes[label], classes[prediction], count)
        for (label, prediction), count in counts.most_common(MAX_CONFUSIONS)
    ]
