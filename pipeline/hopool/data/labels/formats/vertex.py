"""Vertex AI and AutoML import files. Box coordinates are fractions of the image's size."""

import re
from collections.abc import Sequence
from typing import Any

from hopool.data.labels.formats.annotations import AnnotatedImage, Annotation, build_annotation_table
from hopool.data.labels.formats.delimited import iter_lines
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable

_FIRST_LINE = re.compile(r'(?i)\s*("?(train(ing)?|validation|test|unassigned)?"?,\s*)?"?gs://[^,;\t]*(,|$)')
BOX_CELL_COUNT = 8  # four vertices, of which the first and third are required


def read_csv(file: LabelFile) -> LabelTable | None:
    """Lines are `[ML_USE,]URI,LABEL...` with no header, or `[ML_USE,]URI,LABEL,VERTICES` for each box."""
    if not _FIRST_LINE.match(file.text[:4096]):
        return None
    images: dict[str | int, AnnotatedImage] = {}
    max_cell_count = 0
    with file.expect_format("Vertex AI CSV"):
        for number, cells in iter_lines(file.name, file.text, ","):
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                continue
            max_cell_count = max(max_cell_count, len(cells))
            use, uri, *values = ["", *cells] if "://" in cells[0] else cells
            if _is_box(values):
                image = images.setdefault(uri, AnnotatedImage(number, uri, [], {"split": use}))
                if values[0]:
                    annotation = Annotation(values[0], [float(values[index]) for index in (1, 2, 5, 6)])
                    images[uri] = image._replace(annotations=[*(image.annotations or ()), annotation])
            else:
                annotations = [Annotation(value) for value in values if value]
                images[number] = AnnotatedImage(number, uri, annotations or None, {"split": use})
        # `URI,LABEL` alone is an ordinary table, whose cells may be lists.
        return None if max_cell_count < 3 else _build_table(file, list(images.values()))


def _is_box(values: Sequence[str]) -> bool:
    coordinates = values[1:]
    is_numeric = len(coordinates) >= BOX_CELL_COUNT - 2 and all(
        re.fullmatch(r"[-\d.eE]*", cell) for cell in coordinates
    )
    return is_numeric and (any("." in cell for cell in coordinates) or bool(coordinates[5] and not coordinates[2]))


def read_json_lines(file: LabelFile) -> LabelTable | None:
    if "imageGcsUri" not in file.first_record:
        return None
    with file.expect_format("Vertex AI JSON"):
        return _build_table(file, [_parse_record(number, record) for number, record in file.records.items()])


def _parse_record(number: int, record: dict[str, Any]) -> AnnotatedImage:
    tags = [*record.get("classificationAnnotations", ()), *filter(None, [record.get("classificationAnnotation")])]
    annotations = [Annotation(tag["displayName"]) for tag in tags]
    for item in record.get("boundingBoxAnnotations", ()):
        # Protocol buffers omit a value of zero.
        box = [float(item.get(edge, 0)) for edge in ("xMin", "yMin", "xMax", "yMax")]
        annotations.append(Annotation(item["displayName"], box))
    use = record.get("dataItemResourceLabels", {}).get("aiplatform.googleapis.com/ml_use", "")
    return AnnotatedImage(number, record["imageGcsUri"], annotations or None, {"split": use})


def _build_table(file: LabelFile, images: list[AnnotatedImage]) -> LabelTable:
    """Where only some images have a split, the unassigned ones are for training."""
    unassigned = [image.fields["split"].lower() in ("", "unassigned") for image in images]
    default = {} if all(unassigned) else {"split": "train"}
    images = [image._replace(fields=default) if flag else image for image, flag in zip(images, unassigned, strict=True)]
    return build_annotation_table(file, images, is_relative=True)
