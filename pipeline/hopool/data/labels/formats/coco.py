"""COCO: lists of `images`, `categories` and `annotations`. A `bbox` is left, top, width and height in pixels."""

from collections import defaultdict

from hopool.data.labels.formats.annotations import AnnotatedImage, Annotation, build_annotation_table, convert_extent
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable


def read_coco(file: LabelFile) -> LabelTable | None:
    document = file.first_record
    if not {"images", "categories"} <= document.keys():
        return None
    with file.expect_format("COCO"):
        names = {str(category["id"]): category["name"] for category in document["categories"]}
        annotations, is_detection = defaultdict(list), False
        for item in document.get("annotations", ()):
            for segment in item.get("segments_info", [item]):
                is_detection |= bool(segment.get("bbox"))
                box = convert_extent(*segment["bbox"]) if segment.get("bbox") and not segment.get("iscrowd") else None
                annotations[str(item["image_id"])].append(Annotation(names[str(segment["category_id"])], box))
        # Detection is exhaustive, so an image without annotations is negative. In classification it is unlabelled.
        default = () if is_detection else None
        images = [
            AnnotatedImage(
                number,
                image.get("file_name") or image["coco_url"],
                annotations.get(str(image["id"]), default),
                {key: value for key, value in image.items() if key not in ("id", "width", "height", "license")},
            )
            for number, image in enumerate(document["images"], 1)
        ]
        return build_annotation_table(file, images)
