"""Pictures for the report: likely wrong labels, confident mistakes, and heat maps of the evidence for a class."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, product
from typing import Any, NamedTuple

import numpy as np

from hopool.data.sources.reading import Row
from hopool.encoder.features import extract_features
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import Job
from hopool.methods.classifiers.regression import format_number
from hopool.methods.numerics.arrays import Array
from hopool.models.model import Model, load_cached_model
from hopool.reports.pictures import THUMBNAIL_SIDE, draw_heat_map, draw_thumbnail
from hopool.stages.context import LabelledRun
from hopool.stages.fit import FittedSplit
from hopool.stages.images import ImageBatch, ImageFunction, load_row_pixels, map_images
from hopool.stages.label_issues import LabelIssues
from hopool.stages.scan import Source
from hopool.stages.views import Views

MAX_MISTAKES = 24
MAX_LABEL_ISSUES = 12
MAX_HEAT_MAPS = 6
WINDOWS_PER_SIDE = 6


class Card(NamedTuple):
    """A labelled row to show in one section of the report."""

    section: str
    row: int
    caption: str
    draw: ImageFunction


def build_report_cards(run: LabelledRun, fitted: FittedSplit, issues: LabelIssues) -> dict[str, list[dict[str, Any]]]:
    """Return the cards of the report's sections `mistakes`, `evidence` and `label_issues`."""
    sections: dict[str, list[dict[str, Any]]] = {"mistakes": [], "evidence": [], "label_issues": []}
    if run.job.reads_arrays:
        return sections
    thumbnail, count = partial(draw_row_thumbnail, fitted.job), min(MAX_LABEL_ISSUES, int((issues.scores > 0).sum()))
    pairs = zip(issues.rows[:count].tolist(), issues.predictions[:count].to_pylist(), strict=True)
    cards = [Card("label_issues", row, _format_label(prediction), thumbnail) for row, prediction in pairs]
    if len(fitted.split.test):
        cards += (_list_largest_errors if run.labels.is_regression else _list_test_cards)(run, fitted)
    rows = np.array([card.row for card in cards], int)
    views = run.views[rows]
    key = compute_fingerprint("model", fitted.model.name, run.source.hash_rows(views), [card.section for card in cards])
    file = run.cache / f"pictures-{key}.json"
    pictures = file.read_json()
    if not isinstance(pictures, list) or len(pictures) != len(views):
        pictures = draw_pictures(run.source, [card.draw for card in cards], views)
        file.write_json(pictures)
    ids, labels = run.source.ids.take(views.images).to_pylist(), run.build_label_column(rows).to_pylist()
    for card, name, label, picture in zip(cards, ids, map(_format_label, labels), pictures, strict=True):
        sections[card.section].append({"id": name, "label": label, "caption": card.caption, "picture": picture})
    return sections


def _format_label(label: str | float) -> str:
    return label.replace(";", ", ") if isinstance(label, str) else format_number(label)


def _list_largest_errors(run: LabelledRun, fitted: FittedSplit) -> Iterator[Card]:
    rows, predictions = fitted.split.test, fitted.scores[:, 0]
    errors = np.abs(run.targets.take_rows(rows).dense[:, 0] - predictions)
    for index in np.argsort(-errors, kind="stable")[: MAX_MISTAKES // 2]:
        yield Card("mistakes", rows[index], format_number(predictions[index]), partial(draw_row_thumbnail, fitted.job))


def _list_test_cards(run: LabelledRun, fitted: FittedSplit) -> Iterator[Card]:
    """Yield the most confident mistakes, and the highest-scoring test image of some classes."""
    classes, rows, head = run.labels.classes, fitted.split.test, fitted.load_model().require_predictor().head
    targets, probabilities = run.targets.take_rows(rows).dense, head.compute_probabilities(fitted.scores)
    wrong_probabilities = np.where(head.decide_classes(fitted.scores) & (targets < 0), probabilities, 0)
    for index in np.argsort(-wrong_probabilities.max(axis=1), kind="stable")[:MAX_MISTAKES]:
        if probability := wrong_probabilities[index].max():
            caption = f"{classes[wrong_probabilities[index].argmax()]} ({probability:.1%})"
            yield Card("mistakes", rows[index], caption, partial(draw_row_thumbnail, fitted.job))
    present = np.flatnonzero((targets > 0).any(axis=0))
    # An overview is not what a model of tiles sees. `hopool predict` draws its heat maps.
    count = 0 if fitted.job.image.tile_size else min(len(present), MAX_HEAT_MAPS)
    for column in present[np.linspace(0, len(present) - 1, count).astype(int)]:
        index = np.where(targets[:, column] > 0, fitted.scores[:, column], -np.inf).argmax()
        yield Card("evidence", rows[index], classes[column], partial(_draw_evidence, fitted.job, fitted.model, column))


def draw_pictures(source: Source, functions: Sequence[ImageFunction], views: Views) -> list[str | None]:
    """Apply each function to its view, and return data URLs. An unreadable image gives None."""
    tasks = (
        partial(_draw_picture, function, source.select_batch(views[index : index + 1]))
        for index, function in enumerate(functions)
    )
    with source.context.track_stage("draw pictures"):
        return list(source.context.executor.map_tasks("draw", tasks, reads_images=True))


def _draw_picture(function: ImageFunction, batch: ImageBatch, isolate: bool = False) -> str | None:
    (result,) = map_images(function, batch, isolate)
    return None if isinstance(result, Exception) else result


def draw_row_thumbnail(job: Job, content: bytes, row: Row, side: int = THUMBNAIL_SIDE) -> str:
    return draw_thumbnail(load_row_pixels(content, row, job, colour=True), side)


def _draw_evidence(job: Job, model: Location, column: int, content: bytes, row: Row) -> str:
    pixels = load_row_pixels(content, row, job)
    return draw_heat_map(pixels, score_windows(load_cached_model(model, model.name), pixels, job)[..., column])


def score_windows(model: Model, pixels: Array, job: Job) -> Array:
    """Return scores (WINDOWS_PER_SIDE, WINDOWS_PER_SIDE, n_classes) of a grid of overlapping windows.

    Each window's patches are pooled alone, which works for every method.
    """
    (features,) = extract_features(job, [pixels])
    centres = (np.arange(WINDOWS_PER_SIDE) + 0.5) / WINDOWS_PER_SIDE
    windows = (partial(_is_in_window, (x, y)) for y, x in product(centres, centres))
    signatures = (model.encoder.compute_signature(features, window) for window in windows)
    scores = [
        model.require_predictor().score_signatures(model.compactor.compact_signatures(np.stack(batch)))
        for batch in batched(signatures, model.compactor.batch_rows)
    ]
    return np.concatenate(scores).reshape(WINDOWS_PER_SIDE, WINDOWS_PER_SIDE, -1)


def _is_in_window(centre: tuple[float, float], positions: Array) -> Array:
    return np.abs(positions - centre).max(axis=1) < 1 / WINDOWS_PER_SIDE
