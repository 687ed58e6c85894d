"""Tables with a row for each object or verified tag: Open Images, and detection CSV files as Roboflow exports them."""

from dataclasses import replace

from hopool.data.labels.flags import contains_flags
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, match_cells

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def convert_table(table: LabelTable, file: LabelFile) -> LabelTable | None:
    data, edges = file.data, table.find_columns(_EDGES)
    open_images_label = next(iter(table.find_columns(["labelname"])), None)
    presence = next(iter(table.find_columns(["confidence", "present", "presence"])), None)
    has_edges = len(edges) == len(_EDGES) and not data.box_columns
    # Elsewhere, a column of this name may be an annotator's certainty about a single label.
    if presence and not open_images_label and not (data.multi_label and contains_flags(table.columns[presence])):
        presence = None
    if not has_edges and not presence:
        return None
    settings = {"label_column": data.label_column or open_images_label}
    table = replace(table, settings=settings, has_tag_rows=True, presence_column=presence)
    if has_edges and data.boxes:
        is_relative = all(
            match_cells(table.columns[edge], r"^(-?0(\.\d*)?|1(\.0*)?|.*e-\d+|)$").all() for edge in edges
        )
        return replace(table, settings=settings | {"box_columns": tuple(edges)}, has_relative_boxes=is_relative)
    return table
