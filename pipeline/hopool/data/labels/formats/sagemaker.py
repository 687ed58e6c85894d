"""SageMaker Ground Truth manifests: `source-ref` is the image, and each label attribute has `<attribute>-metadata`."""

from typing import Any

from hopool.data.labels.formats.annotations import (
    AnnotatedImage,
    Annotation,
    build_annotation_table,
    choose_field,
    convert_extent,
)
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable


def read_manifest(file: LabelFile) -> LabelTable | None:
    if "source-ref" not in file.first_record:
        return None
    keys = dict.fromkeys(key for record in file.records.values() for key in record)
    attributes = [key for key in keys if f"{key}-metadata" in keys]
    if not attributes:
        return None
    attribute, images = choose_field(file, attributes), []
    with file.expect_format("SageMaker JSON"):
        for number, record in file.records.items():
            fields = {key: value for key, value in record.items() if key.removesuffix("-metadata") not in attributes}
            images.append(
                AnnotatedImage(number, fields.pop("source-ref"), _parse_annotations(record, attribute), fields)
            )
        return build_annotation_table(file, images)


def _parse_annotations(record: dict[str, Any], attribute: str) -> list[Annotation] | None:
    value, metadata = record.get(attribute), record.get(f"{attribute}-metadata", {})
    if value is None or "failure-reason" in metadata:
        return None
    if isinstance(value, list):
        return [Annotation(metadata["class-map"][str(index)]) for index in value]
    if not isinstance(value, dict):
        return [Annotation(metadata["class-name"])]
    return [
        Annotation(
            metadata["class-map"][str(item["class_id"])],
            convert_extent(item["left"], item["top"], item["width"], item["height"]),
        )
        for item in value["annotations"]
    ]
