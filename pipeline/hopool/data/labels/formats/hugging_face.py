"""Hugging Face detection metadata: a column `objects` with a list of categories and a list of COCO-style boxes."""

import json

from hopool.data.labels.formats.annotations import AnnotatedImage, Annotation, build_annotation_table, convert_extent
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, match_cells


def convert_table(table: LabelTable, file: LabelFile) -> LabelTable | None:
    columns = table.columns
    if not {"file_name", "objects"} <= columns.keys() or file.data.label_column not in (None, "objects"):
        return None
    if not match_cells(columns["objects"], r'^\{.*"bbox"').any():
        return None
    records = [
        dict(zip(columns, row, strict=True)) for row in zip(*(c.to_pylist() for c in columns.values()), strict=True)
    ]
    images = []
    with file.expect_format("Hugging Face metadata"):
        for line, record in zip(table.lines, records, strict=True):
            name, cell, annotations = record.pop("file_name"), record.pop("objects"), None
            if cell:
                objects = json.loads(cell)
                labels = next(objects[key] for key in ("categories", "category", "label", "labels") if key in objects)
                pairs = zip(labels, objects["bbox"], strict=True)
                annotations = [Annotation(str(label), convert_extent(*box)) for label, box in pairs]
            images.append(AnnotatedImage(line, name, annotations, record))
        return build_annotation_table(file, images)
