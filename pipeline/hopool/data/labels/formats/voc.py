"""PASCAL VOC's `ImageSets/Main` and `ImageSets/Action`: directories of `<class>_<split>.txt`."""

import re
from collections.abc import Collection
from xml.etree import ElementTree

from hopool.data.labels.formats.annotations import BOX_COLUMNS, build_record_table
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable
from hopool.errors import RequestError
from hopool.files import Location
from hopool.methods.classifiers.metrics import Interpolation

FIRST_AREA_YEAR = 2010  # Earlier challenges used 11-point average precision.
_LIST_NAME = re.compile(r"([^.].*)_(train|val|test|trainval)\.txt")
_LINE = re.compile(r"\s*(\S+\s+(\d+\s+)?[+-]?[01]\s*)?")

type Key = tuple[str, ...]  # an image, and for actions the number of an object in it


def read_voc_lists(file: LabelFile) -> LabelTable | None:
    directory = file.location
    matches = [] if file.version else list(filter(None, map(_LIST_NAME.fullmatch, sorted(directory.list_children()))))
    if any(match[2] == "train" for match in matches):
        matches = [match for match in matches if match[2] != "trainval"]
    if not matches:
        return None
    rows: dict[Key, dict[str, str | float]] = {}
    for match, content in zip(matches, directory.read_many([match[0] for match in matches]), strict=True):
        for number, line in enumerate((content or b"").decode("utf-8-sig", "replace").splitlines(), 1):
            if not _LINE.fullmatch(line):
                raise RequestError(f"line {number} of {directory / match[0]} is not an image id followed by 1, 0 or -1")
            if cells := line.split():
                row = rows.setdefault(tuple(cells[:-1]), {"/image": f"{cells[0]}.jpg", "/split": match[2]})
                row[match[1]] = cells[-1]
    settings = {"id_column": "/image", "label_column": None, "split_column": "/split", "box_columns": None}
    classes = sorted({name for row in rows.values() for name in row} - {"/image", "/split"})
    implied = {"concept_columns": tuple(classes), "blank": "unknown", "unknown_labels": ("0",)}
    if any(len(key) == 2 for key in rows):
        _add_boxes(directory.parent.parent / "Annotations", rows)
        implied["box_columns"] = BOX_COLUMNS
    lines, ap = range(1, len(rows) + 1), _get_interpolation(directory, rows)
    return build_record_table(file.name, list(rows.values()), lines, settings=settings | implied, ap=ap)


def _get_interpolation(directory: Location, keys: Collection[Key]) -> Interpolation:
    """The year is in the directory's name or, from 2008 on, at the start of the image ids."""
    years = re.findall(r"(?i)voc\W?(20\d\d)", directory.parent.parent.name)
    years = years or [key[0][:4] for key in keys if re.fullmatch(r"20\d\d_\d{6}", key[0])]
    return "area" if directory.name != "Main" or int(max(years, default=0)) >= FIRST_AREA_YEAR else "11-point"


def _add_boxes(annotations: Location, rows: dict[Key, dict[str, str | float]]) -> None:
    """VOC numbers objects and pixels from 1, and a box includes both of its edges."""
    images = sorted({key[0] for key in rows})
    documents = dict(zip(images, annotations.read_many([f"{image}.xml" for image in images]), strict=True))
    for (image, *number), row in rows.items():
        try:
            person = ElementTree.fromstring(documents[image] or b"").findall("object")[int(number[0]) - 1]
            for column, edge in zip(BOX_COLUMNS, ("xmin", "ymin", "xmax", "ymax"), strict=True):
                row[column] = float(person.findtext(f"bndbox/{edge}", "")) - (1 if edge.endswith("min") else 0)
        except (ElementTree.ParseError, IndexError, ValueError):
            raise RequestError(
                f"{annotations / image}.xml is missing, or has no box for object {''.join(number)}"
            ) from None
