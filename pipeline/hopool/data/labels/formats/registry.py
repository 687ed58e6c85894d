"""The formats of label files. To add one, write its reader in a module of this package and register it here."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hopool.data.labels.formats import (
    celeba,
    chexpert,
    coco,
    cvat,
    datasets,
    delimited,
    excel,
    hugging_face,
    label_studio,
    records,
    sagemaker,
    tag_rows,
    vertex,
    voc,
    yolo,
)
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable

type Reader = Callable[[LabelFile], LabelTable | None]
type Dialect = Callable[[LabelTable, LabelFile], LabelTable | None]


class Format(NamedTuple):
    read: Reader
    name_pattern: str  # a regular expression for the end of the file names to try it on
    standard_paths: tuple[str, ...] = ()  # paths that are looked for in a source when data.labels is unset


_JSON = r"\.(jsonl?|ndjson|manifest)"
# The first reader that returns a table decides.
FORMATS = (
    Format(voc.read_voc_lists, "", ("ImageSets/Main",)),
    Format(datasets.read_flowers, r"\.mat", ("imagelabels.mat",)),
    Format(datasets.read_pets, r"trainval\.txt", ("annotations/trainval.txt",)),
    Format(datasets.read_cub, r"train_test_split\.txt", ("train_test_split.txt",)),
    Format(datasets.read_tiny_imagenet, r"val_annotations\.txt", ("val/val_annotations.txt",)),
    Format(yolo.read_yolo, r"\.(ya?ml|names)|classes\.txt", ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")),
    Format(coco.read_coco, r"\.json", ("_annotations.coco.json", "annotations/instances*.json")),
    Format(cvat.read_cvat, r"\.xml", ("annotations.xml",)),
    Format(label_studio.read_tasks, _JSON),
    Format(sagemaker.read_manifest, _JSON),
    Format(vertex.read_json_lines, _JSON),
    Format(vertex.read_csv, r"\.csv"),
    Format(records.read_json, _JSON, ("metadata.jsonl",)),
    Format(records.read_parquet, r"\.(parquet|pq)", ("metadata.parquet",)),
    Format(excel.read_workbook, r"\.(xls[xm]?|ods|numbers)"),
    Format(delimited.read_delimited, r"(?<!\.xml)(?<!\.yaml)", ("_classes.csv", "_annotations.csv", "metadata.csv")),
)
# Tables that are recognized by their columns, whatever the file's format.
DIALECTS: tuple[Dialect, ...] = (
    label_studio.convert_table,
    hugging_face.convert_table,
    chexpert.convert_table,
    celeba.convert_table,
    tag_rows.convert_table,
)
# The start of a label file's name, and the relative path of a file that is read together with it.
COMPANION_FILES = (
    ("imagelabels", "setid.mat"),
    ("trainval.txt", "test.txt"),
    ("train_test_split.txt", "images.txt"),
    *(("list_attr_celeba", path) for path in celeba.COMPANION_FILES),
)


def read_label_file(file: LabelFile, formats: Sequence[Format]) -> LabelTable | None:
    """Return the table in `file`, or None if it has none of the `formats`."""
    readers = [entry.read for entry in formats if re.search(f"(?i)({entry.name_pattern})$", file.location.name)]
    table = next(filter(None, (read(file) for read in readers)), None)
    return table and apply_dialect(table, file)


def apply_dialect(table: LabelTable, file: LabelFile) -> LabelTable:
    if table.settings:
        return table
    return next(filter(None, (convert(table, file) for convert in DIALECTS)), table)
