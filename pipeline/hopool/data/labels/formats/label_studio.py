"""Label Studio: the JSON export of tasks, and the flat CSV and JSON-MIN exports. Coordinates are percentages."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from hopool.data.labels.formats.annotations import (
    AnnotatedImage,
    Annotation,
    Box,
    bound_points,
    build_annotation_table,
    choose_field,
    convert_extent,
    rotate_box,
)
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.matching import IMAGE_SUFFIX
from hopool.data.labels.tables import LabelTable, build_column, match_cells
from hopool.errors import RequestError

_BOOKKEEPING = ("id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement")
_RESULT_CELL = r'^\[?\{.*"(choices|taxonomy|\w*labels)": '


def read_tasks(file: LabelFile) -> LabelTable | None:
    """Return a row for each annotation of a task, so that annotators who disagree conflict."""
    if "data" not in file.first_record or not {"annotations", "completions"} & file.first_record.keys():
        return None
    with file.expect_format("Label Studio JSON"):
        tasks = [(number, task["data"], list(_iter_results(task))) for number, task in file.records.items()]
        results = [item for _, _, annotations in tasks for items in annotations for item in items]
        control = choose_field(file, (item["from_name"] for item in results))
        has_regions = any("original_width" in item for item in results if item["from_name"] == control)
        image_key = _choose_image_key(file, tasks[0][1])
        images = []
        for number, data, annotations in tasks:
            fields = {key: value for key, value in data.items() if key != image_key}
            for items in annotations or [[]]:
                # A region's size is beside its value in this export, and inside it in the flat ones.
                values = [item | item["value"] for item in items if item["from_name"] == control]
                is_labelled = values or (has_regions and annotations)
                images.append(
                    AnnotatedImage(number, data[image_key], _parse_annotations(values) if is_labelled else None, fields)
                )
        return build_annotation_table(file, images)


def convert_table(table: LabelTable, file: LabelFile) -> LabelTable | None:
    """Drop the task number and other bookkeeping, and parse the cells that hold results as JSON."""
    controls = [
        name
        for name, cells in table.columns.items()
        if pc.any(pc.match_substring(cells, "{")).as_py() and match_cells(cells, _RESULT_CELL).any()
    ]
    if not controls and len(table.find_columns(("annotationid", "annotator"))) < 2:
        return None
    requested = {file.data.id_column, file.data.label_column, file.data.group_column}
    dropped = set(table.find_columns(_BOOKKEEPING)) - requested
    table = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in dropped})
    if not controls or file.data.label_column not in (None, *controls):
        return table
    control = choose_field(file, [*controls, *table.find_columns(("label", "choice"))])
    rows = list(zip(*(cells.to_pylist() for cells in table.columns.values()), strict=True))
    records = [dict(zip(table.columns, row, strict=True)) for row in rows]
    image_key, images = _choose_image_key(file, records[0]), []
    with file.expect_format("Label Studio data"):
        for line, record in zip(table.lines, records, strict=True):
            name, cell = record.pop(image_key), record.pop(control)
            value = json.loads(cell) if cell.startswith(("{", "[")) else {"choices": [cell]}
            annotations = _parse_annotations(value if isinstance(value, list) else [value]) if cell else None
            images.append(AnnotatedImage(line, name, annotations, record))
        return build_annotation_table(file, images)


def _iter_results(task: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Yield the labelled results of each annotation that was not skipped; only the ground truth's, if there is one."""
    annotations = [
        item for item in task.get("annotations") or task.get("completions", ()) if not item.get("was_cancelled")
    ]
    for annotation in [item for item in annotations if item.get("ground_truth")] or annotations:
        yield [item for item in annotation["result"] if _get_labels(item.get("value", {}))]


def _choose_image_key(file: LabelFile, data: dict[str, Any]) -> str:
    is_image = match_cells(build_column(map(str, data.values())), rf"{IMAGE_SUFFIX}($|[?&])")
    keys = [key for key, flag in zip(data, is_image, strict=True) if flag]
    requested = file.data.id_column or (keys[0] if len(keys) == 1 else "image")
    if requested not in data:
        raise RequestError(f"set data.id_column to the field of {file.name} that names the image: {', '.join(data)}")
    return requested


def _get_labels(value: dict[str, Any]) -> list[str]:
    """A taxonomy gives paths from its root, whose last items are the labels."""
    lists = [items for key, items in value.items() if key in ("choices", "taxonomy") or key.endswith("labels")]
    return [item[-1] if isinstance(item, list) else item for items in lists for item in items]


def _parse_annotations(values: list[dict[str, Any]]) -> list[Annotation]:
    return [Annotation(label, _get_box(value)) for value in values for label in _get_labels(value)]


def _get_box(value: dict[str, Any]) -> Box | None:
    if "original_width" not in value:
        return None
    scales = value["original_width"] / 100, value["original_height"] / 100
    if "points" in value:
        return bound_points(
            [number * scale for point in value["points"] for number, scale in zip(point, scales, strict=True)]
        )
    if "height" not in value:
        return None
    box = convert_extent(
        *(value[key] * scale for key, scale in zip(("x", "y", "width", "height"), scales * 2, strict=True))
    )
    return rotate_box(box, value.get("rotation", 0), complex(*box[:2]))
