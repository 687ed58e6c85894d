"""CelebA: `list_attr_celeba`, with the split in `list_eval_partition` and the people in `identity_CelebA`."""

import re
from dataclasses import replace

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, build_column

_SPLITS = {"0": "train", "1": "val", "2": "test"}
_SPLIT_FILES = ("list_eval_partition.txt", "list_eval_partition.csv", "../Eval/list_eval_partition.txt")
_IDENTITY_FILES = ("identity_CelebA.txt",)
COMPANION_FILES = (*_SPLIT_FILES, *_IDENTITY_FILES)


def convert_table(table: LabelTable, file: LabelFile) -> LabelTable | None:
    if not file.location.name.lower().startswith("list_attr_celeba"):
        return None
    names, columns = next(iter(table.columns.values())).to_pylist(), dict(table.columns)
    if splits := _read_pairs(file, _SPLIT_FILES):
        columns["split"] = build_column([_SPLITS.get(splits.get(name, ""), "") for name in names])
    if identities := _read_pairs(file, _IDENTITY_FILES):
        columns["person_id"] = build_column([identities.get(name, "") for name in names])
    return replace(table, columns=columns)


def _read_pairs(file: LabelFile, paths: tuple[str, ...]) -> dict[str, str]:
    """Return {image name: number} from the first of `paths` that exists."""
    sibling = next((sibling for sibling in map(file.get_sibling, paths) if sibling.version), None)
    return dict(re.findall(r"(?m)^(\S+?)[\s,]+(\d+)\s*$", sibling.text)) if sibling else {}
