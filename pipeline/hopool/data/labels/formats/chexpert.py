"""CheXpert: after the view's columns, a column for each finding with 1, 0, -1 (uncertain) or blank (not mentioned)."""

from dataclasses import replace

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable
from hopool.errors import RequestError


def convert_table(table: LabelTable, file: LabelFile) -> LabelTable | None:
    names, data = list(table.columns), file.data
    if not {"Frontal/Lateral", "AP/PA"} <= set(names) or data.label_column:
        return None
    if not data.concept_columns and data.blank is None:
        raise RequestError(
            f"a blank cell of {table.name} is a finding that is not mentioned: set data.blank to negative or unknown"
        )
    concepts = data.concept_columns or tuple(names[names.index("AP/PA") + 1 :])
    return replace(table, settings={"concept_columns": concepts, "unknown_labels": data.unknown_labels or ("-1",)})
