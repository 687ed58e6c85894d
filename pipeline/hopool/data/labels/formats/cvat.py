"""CVAT for images 1.1: an `<image>` holds `<tag>` elements and shapes, each with a `label` attribute."""

import re
from xml.etree import ElementTree

from hopool.data.labels.formats.annotations import (
    AnnotatedImage,
    Annotation,
    Box,
    bound_points,
    build_annotation_table,
    convert_extent,
    rotate_box,
)
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.layouts import parse_split_name
from hopool.data.labels.tables import LabelTable
from hopool.errors import RequestError


def read_cvat(file: LabelFile) -> LabelTable | None:
    try:
        document = ElementTree.fromstring(file.read_bytes())
    except ElementTree.ParseError as error:
        raise RequestError(f"{file.name} is not valid XML: {error}") from None
    if document.tag != "annotations":
        return None
    if document.find("image") is None:
        raise RequestError(f"{file.name} has no <image> elements: export it as 'CVAT for images', not for video")
    # With shapes, an image that has none is negative. With only tags, it is unlabelled.
    default = () if any(element.tag != "tag" for element in document.iterfind("image/*[@label]")) else None
    with file.expect_format("CVAT XML"):
        images = []
        for number, image in enumerate(document.iterfind("image"), 1):
            annotations = [Annotation(item.attrib["label"], _get_box(item)) for item in image.iterfind("*[@label]")]
            fields = {"split": parse_split_name(image.get("subset", ""))[0]}
            images.append(AnnotatedImage(number, image.attrib["name"], annotations or default, fields))
        return build_annotation_table(file, images)


def _get_box(shape: ElementTree.Element) -> Box | None:
    if shape.tag == "box":
        left, top, right, bottom = box = [float(shape.attrib[edge]) for edge in ("xtl", "ytl", "xbr", "ybr")]
        return rotate_box(box, float(shape.get("rotation", 0)), complex(left + right, top + bottom) / 2)
    if shape.tag == "polygon":
        return bound_points([float(number) for number in re.split("[;,]", shape.attrib["points"])])
    if shape.tag == "mask":
        return convert_extent(*(float(shape.attrib[key]) for key in ("left", "top", "width", "height")))
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = (float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
        box = [x - x_radius, y - y_radius, x + x_radius, y + y_radius]
        return rotate_box(box, float(shape.get("rotation", 0)), complex(x, y))
    return None
