"""Metrics of scores. Targets are (n_images, n_classes): 1 for positive, -1 for negative, 0 for unknown and ignored."""

__lazy_modules__ = ["scipy.special"]

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from scipy.special import stdtrit

from hopool.methods.classifiers.head import Head
from hopool.methods.classifiers.regression import (
    REGRESSION_METRICS,
    compute_regression_metrics,
    format_regression_metrics,
)
from hopool.methods.classifiers.targets import POSITIVE, Targets
from hopool.methods.numerics.arrays import Array

Interpolation = Literal["step", "area", "11-point"]
HEADLINE_METRICS = ("accuracy", "mean_class_accuracy", "map", *REGRESSION_METRICS)
NORMAL_QUANTILE = 1.959964  # at 0.975


def compute_precision_recall(scores: Array, targets: Array) -> tuple[Array, Array]:
    """Return the precision and the number of true positives at each distinct score, from the highest."""
    scores, is_positive = scores[targets != 0], targets[targets != 0] > 0
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    true_positives = is_positive[order].cumsum()[ends]
    return true_positives / (ends + 1), true_positives


def compute_average_precision(scores: Array, targets: Array, interpolation: Interpolation = "step") -> float:
    """Return one class's AP, or NaN if it has no positive. Equal scores form one step, so row order has no effect.

    >>> round(compute_average_precision(np.arange(5, 0, -1), np.array([1, -1, -1, 1, 1]), "area"), 4)
    0.7333
    """
    if not (targets > 0).any():
        return float("nan")
    precision, true_positives = compute_precision_recall(scores, targets)
    if interpolation != "step":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    if interpolation == "11-point":
        return float(precision[np.searchsorted(10 * true_positives, np.arange(11) * true_positives[-1])].mean())
    return float(np.diff(true_positives, prepend=0) @ precision / true_positives[-1])


def compute_average_precisions(scores: Array, targets: Array, interpolation: Interpolation = "step") -> Array:
    columns = zip(scores.T, targets.T, strict=True)
    return np.array([compute_average_precision(*column, interpolation) for column in columns])


def compute_class_accuracies(scores: Array, targets: Array) -> Array:
    """Return each class's recall, or NaN if it has no image."""
    is_member = targets > 0
    is_correct = is_member & (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]))
    with np.errstate(invalid="ignore"):
        return is_correct.sum(axis=0) / is_member.sum(axis=0)


def compute_accuracy(scores: Array, targets: Array) -> float:
    return float((targets[np.arange(len(targets)), scores.argmax(axis=1)] > 0).mean())


def average_defined(values: Array) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else float("nan")


def compute_metrics(
    scores: Array, targets: Array, multi_label: bool, interpolation: Interpolation, head: Head | None = None
) -> dict[str, Any]:
    """Return the headline metrics, and under `per_class` a list for each metric. Undefined values are None.

    Float `targets` are those of a regression, whose `head` gives the constant prediction and the interval.
    """
    if targets.dtype.kind == "f":
        parameters = (head.intercepts[0], head.thresholds[0]) if head else ()
        return compute_regression_metrics(scores, targets, *parameters) | {"per_class": {"n": [len(targets)]}}
    precisions = compute_average_precisions(scores, targets, interpolation)
    metrics: dict[str, Any] = {}
    per_class = {"n": (targets > 0).sum(axis=0).tolist(), "ap": list(map(_replace_nan, precisions))}
    if not multi_label:
        recalls = compute_class_accuracies(scores, targets)
        metrics = {"accuracy": compute_accuracy(scores, targets), "mean_class_accuracy": average_defined(recalls)}
        per_class["accuracy"] = list(map(_replace_nan, recalls))
    return metrics | {
        "map": _replace_nan(average_defined(precisions)),
        "ap": interpolation,
        "n_classes_scored": int((~np.isnan(precisions)).sum()),
        "per_class": per_class,
    }


def _replace_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def select_headline_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metrics[name] for name in HEADLINE_METRICS if name in metrics}


def compute_split_interval(values: Array, test_train_ratio: float, is_fraction: bool = True) -> tuple[float, float]:
    """Return a 95% interval of the mean over splits, with Nadeau and Bengio's correction for shared images."""
    variance = (1 / len(values) + test_train_ratio) * values.var(ddof=1)
    half_width = stdtrit(len(values) - 1, 0.975) * np.sqrt(variance)
    low, high = float(values.mean() - half_width), float(values.mean() + half_width)
    return (max(low, 0.0), min(high, 1.0)) if is_fraction else (low, high)


def compute_test_intervals(metrics: Mapping[str, Any], targets: Targets) -> dict[str, tuple[float, float]]:
    """Return a 95% Wilson interval for each headline metric of one test set. Each group counts as one sample."""
    if targets.is_regression:
        return {}
    groups, members = targets.groups, (targets.values == POSITIVE).tocsc()
    group_counts = np.array([len(np.unique(groups[rows])) for rows in np.split(members.indices, members.indptr[1:-1])])
    group_counts = group_counts[group_counts > 0]
    intervals = {}
    for name, value in select_headline_metrics(metrics).items():
        if value is not None:
            # A mean over classes has at most the variance of a proportion of this many samples.
            count = len(np.unique(groups)) if name == "accuracy" else len(group_counts) ** 2 / (1 / group_counts).sum()
            shrinkage = NORMAL_QUANTILE**2 / count
            centre = (value + shrinkage / 2) / (1 + shrinkage)
            half_width = np.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
            intervals[name] = max(float(centre - half_width), 0.0), min(float(centre + half_width), 1.0)
    return intervals


def index_by_class(per_class: dict[str, list[Any]], classes: list[str]) -> dict[str, dict[str, Any]]:
    return {name: {key: values[index] for key, values in per_class.items()} for index, name in enumerate(classes)}


def format_headline_metrics(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the label and the formatted value of each headline metric, for the terminal and the report."""
    if "rmse" in metrics:
        return format_regression_metrics(metrics)
    n_scored, n_classes = metrics["n_classes_scored"], metrics["n_classes"]
    coverage = f", over {n_scored} of {n_classes} classes" if n_scored < n_classes else ""
    labels = {
        "mean_class_accuracy": "mean class accuracy",
        "accuracy": "accuracy",
        "map": f"MAP ({metrics['ap']} AP{coverage})",
    }
    intervals = {key: f" (95%: {low:.1%} to {high:.1%})" for key, (low, high) in metrics.get("intervals", {}).items()}
    suffix = " on chosen images" if metrics.get("n_chosen") else ""
    return [
        (label + suffix, f"{metrics[key]:.1%}{intervals.get(key, '')}")
        for key, label in labels.items()
        if metrics.get(key) is not None
    ]
