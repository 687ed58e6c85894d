"""Charts, as the bytes of PNG files."""

import io
import warnings
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hopool.methods.classifiers.metrics import compute_precision_recall
from hopool.methods.numerics.arrays import Array

MAX_MATRIX_SIDE = 400  # cells; beyond it, adjacent classes share a cell
MAX_TICK_LABELS = 120
MAX_ANNOTATED_CLASSES = 25
MAX_ANNOTATED_POINTS = 40
MAX_LABEL_LENGTH = 22
MAX_CURVES = 24
MAX_CURVE_POINTS = 2000
CURVES_PER_ROW = 6


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The font may lack glyphs of a class name, which the table shows.
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    return buffer.getvalue()


def truncate_label(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…"


def plot_confusion_matrix(labels: Array, predictions: Array, classes: Sequence[str]) -> bytes:
    """Plot the row-normalized confusion matrix of `labels` and `predictions`, which are indices into `classes`."""
    class_count = len(classes)
    bin_count = min(class_count, MAX_MATRIX_SIDE)
    counts = np.zeros((bin_count, bin_count))
    np.add.at(counts, (labels * bin_count // class_count, predictions * bin_count // class_count), 1)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(2.5 + 0.3 * class_count, 12 if class_count > 30 else 7)
    figure = Figure((side, side))
    axes = figure.subplots(subplot_kw={"xlabel": "predicted class", "ylabel": "true class"})
    edge = class_count - 0.5
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1, extent=(-0.5, edge, edge, -0.5))
    if class_count <= MAX_TICK_LABELS:
        tick_labels = [truncate_label(name) for name in classes]
        style: dict[str, Any] = {"fontsize": min(9, 620 / class_count), "parse_math": False}
        axes.set_xticks(range(class_count), tick_labels, rotation=90, **style)
        axes.set_yticks(range(class_count), tick_labels, **style)
    if class_count <= MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.4 else "black"
            axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", fontsize=7, color=colour)
    return encode_png(figure)


def plot_precision_recall(scores: Array, targets: Array, classes: Sequence[str]) -> bytes:
    """Plot one curve for each of the most frequent concepts. `scores` and `targets` are (images, classes)."""
    positive_counts = (targets > 0).sum(axis=0)
    curve_count = int(np.clip(np.count_nonzero(positive_counts), 1, MAX_CURVES))
    class_indices = np.sort(np.argsort(-positive_counts, kind="stable")[:curve_count])
    column_count, row_count = min(curve_count, CURVES_PER_ROW), ceil(curve_count / CURVES_PER_ROW)
    width, height = 1.7 * column_count + 0.6, 1.8 * row_count + 0.4
    figure = Figure((width, height))
    figure.subplots_adjust(hspace=0.45, bottom=0.55 / height, left=0.65 / width)
    for position, index in enumerate(class_indices, 1):
        axes = figure.add_subplot(row_count, column_count, position)
        axes.set(xlim=(0, 1), ylim=(0, 1.03), xticks=[0, 1], yticks=[0, 1])
        axes.set_title(truncate_label(classes[index]), fontsize=9, parse_math=False)
        if positive_counts[index]:
            precision, true_positives = compute_precision_recall(scores[:, index], targets[:, index])
            points = np.unique(np.linspace(0, len(precision) - 1, MAX_CURVE_POINTS).astype(int))
            recall = true_positives[points] / true_positives[-1]
            axes.step(np.append(0, recall), np.append(precision[0], precision[points]))
    figure.supxlabel("recall", fontsize=10)
    figure.supylabel("precision", fontsize=10)
    return encode_png(figure)


def plot_predictions(values: Array, predictions: Array, name: str) -> bytes:
    """Plot a regression's `predictions` against the true `values` of the target `name`."""
    figure = Figure((5.5, 5.5))
    axes = figure.subplots()
    axes.plot(values, predictions, "o", markersize=4, alpha=float(np.clip(300 / len(values), 0.02, 0.7)))
    axes.axline((values[0], values[0]), slope=1, color="grey", linewidth=1)
    axes.set_aspect("equal", "datalim")
    axes.set_xlabel(f"true {truncate_label(name)}", parse_math=False)
    axes.set_ylabel(f"predicted {truncate_label(name)}", parse_math=False)
    return encode_png(figure)


def plot_sweep(rows: list[dict[str, Any]], metric: str, label: str) -> bytes:
    """Plot `metric` against signature length and time. Points have their row's number; selected rows are orange."""
    figure = Figure((9, 3.6))
    cost_labels = {"signature_length": "signature length", "ms_per_image": "ms per image, on one core"}
    percentages = [100 * (row[metric] or 0) for row in rows]
    colours = ["C1" if row["chosen"] else "C0" for row in rows]
    for axes, (key, cost_label) in zip(figure.subplots(1, 2, sharey=True), cost_labels.items(), strict=True):
        costs = [row[key] for row in rows]
        axes.scatter(costs, percentages, c=colours)
        axes.set(xlabel=cost_label, xscale="log" if max(costs) > 10 * min(costs) > 0 else "linear")
        axes.ticklabel_format(axis="y", useOffset=False)
        if len(rows) <= MAX_ANNOTATED_POINTS:
            for number, point in enumerate(zip(costs, percentages, strict=True), 1):
                axes.annotate(str(number), point, (4, 3), textcoords="offset points", fontsize=8)
    figure.axes[0].set_ylabel(f"{label} (%)", fontsize=9)
    return encode_png(figure)
