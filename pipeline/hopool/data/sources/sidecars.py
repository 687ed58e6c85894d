"""Labels, groups and splits from the `.cls` and `.json` files beside images, as in WebDataset and img2dataset.

The files of one sample share a key: the path up to the first dot of the file name. The rest is the file's field.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import batched

import pyarrow as pa

from hopool.data.sources.columns import build_image_column_error, find_column, format_cell, normalize_name
from hopool.data.sources.listing import list_files
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.settings import DataSettings

type Annotation = dict[str, str]  # some of "label", "group" and "split"

HAS_SIDECAR = "has_sidecar"
MAX_SIDECAR_BYTES = 2**20
PROBE_COUNT = 256  # loose sidecars that are read to decide whether to read them all
# Patterns of normalised JSON keys, in order of preference
DEFAULT_KEYS = {
    "label": ("label", "labels", "cls"),
    "group": (
        "(group|patient)(id|no|number)?",
        "(subject|donor|participant|case|lesion|slide|specimen|study|video)(id|no|number)",
    ),
    "split": ("split",),
}


def get_sidecar_suffixes(data: DataSettings) -> tuple[str, str]:
    """Return the suffixes of plain-text and JSON sidecars. `data.label_column` may name the former, as in `txt`."""
    name = (data.label_column or "").lower()
    return f".{name}" if re.fullmatch(r"[\w.]+", name) and name != "label" else ".cls", ".json"


def parse_sidecar(name: str, content: bytes, data: DataSettings) -> Annotation | ValueError:
    """Return an error instead of raising it, since it matters only if the file belongs to an image."""
    try:
        if not name.lower().endswith(".json"):
            return {"label": content.decode("utf-8-sig").strip()}
        record = json.loads(content)
    except ValueError as error:
        return error
    if not isinstance(record, dict):
        return {}
    keys = _choose_keys(tuple(record), data.label_column, data.group_column, data.split_column)
    return {role: format_cell(record[key]) for role, key in keys.items()}


@lru_cache(256)
def _choose_keys(keys: tuple[str, ...], *requested_keys: str | None) -> dict[str, str]:
    """Return the key for each role in `DEFAULT_KEYS` that has one."""
    chosen = {}
    for (role, patterns), requested in zip(DEFAULT_KEYS.items(), requested_keys, strict=True):
        defaults = (key for pattern in patterns for key in keys if re.fullmatch(pattern, normalize_name(key)))
        if key := find_column(keys, requested) if requested else next(defaults, None):
            chosen[role] = key
    return chosen


def split_key(path: str) -> tuple[str, str]:
    """Return (key, field).

    >>> split_key("v1.0/0001.rgb.png")
    ('v1.0/0001', 'rgb.png')
    """
    directory, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    return directory + slash + stem, field


def is_selected_image(path: str, data: DataSettings) -> bool:
    """Return whether `data.image_column` is unset, or is the field of `path` or a dotted part of it."""
    return data.image_column is None or f".{data.image_column.strip('.')}.".lower() in f".{split_key(path)[1]}.".lower()


def build_annotation_columns(
    paths: Sequence[str], sidecars: Mapping[str, Annotation | ValueError], container: Location, data: DataSettings
) -> dict[str, pa.Array]:
    """Return the columns `label`, `group` and, if there is one, `split`, for the images `paths` in `container`."""
    image_names = {*paths, *map(_remove_suffix, paths)} if sidecars else set()
    by_image, by_key, samples = defaultdict(list), defaultdict(list), defaultdict(list)
    for name in sorted(sidecars, key=lambda name: name.lower().endswith(".json")):  # JSON takes precedence.
        key, field = split_key(name)
        if "." in field and _remove_suffix(name) in image_names:
            by_image[_remove_suffix(name)].append(name)
        elif re.fullmatch(r"([^\W\d]+\.)*\w+", field):  # cat.2.json does not describe cat.1.jpg.
            by_key[key].append(name)
    for path in paths if sidecars else ():
        samples[split_key(path)[0]].append(path)

    def merge_sidecars(names: Iterable[str]) -> Annotation:
        merged: Annotation = {}
        for name in names:
            if isinstance(annotation := sidecars[name], ValueError):
                raise RequestError(f"the sidecar file {container / name} is invalid: {annotation}")
            merged |= {role: value for role, value in annotation.items() if value}
        return merged

    annotations: dict[str, Annotation] = {}
    for key, sample in samples.items():
        shared = merge_sidecars(by_key.get(key, ()))
        described = _choose_described_images(sample, container, data) if "label" in shared else sample
        if len(described) > 1 and "label" in shared:
            shared.setdefault("group", f"{container.name}/{key}")  # Views of one sample must not straddle a split.
        for path in sample:
            specific = merge_sidecars([*by_image.get(_remove_suffix(path), ()), *by_image.get(path, ())])
            annotations[path] = shared | specific if path in described else specific
    columns = {
        role: pa.array([annotations.get(path, {}).get(role) for path in paths], pa.string()) for role in DEFAULT_KEYS
    }
    return {role: column for role, column in columns.items() if role != "split" or column.null_count < len(column)}


def _remove_suffix(path: str) -> str:
    return path.rpartition(".")[0]


def _choose_described_images(sample: list[str], container: Location, data: DataSettings) -> list[str]:
    """Return the images of a sample that its label applies to. The others may be masks or depth maps."""
    if data.image_column or len(sample) == 1:
        return [path for path in sample if is_selected_image(path, data)]
    fields = [split_key(path)[1] for path in sample]
    plain_paths = [path for path, field in zip(sample, fields, strict=True) if "." not in field]
    if len(plain_paths) != 1:
        key = split_key(sample[0])[0]
        raise build_image_column_error(f"the sample {key!r} in {container} has {len(sample)} images", fields)
    return plain_paths


def read_sidecars(root: Location, images: pa.Table, data: DataSettings) -> pa.Table:
    """Return the catalogue `images` with the labels, groups and splits in the sidecars of its loose files."""
    if HAS_SIDECAR not in images.column_names:
        return images
    paths, suffixes = images["id"].to_pylist(), get_sidecar_suffixes(data)
    keys = {split_key(path)[0] for path in paths}
    files = list_files(root, suffixes).select(suffixes).to_pylist()
    names = [file["id"] for file in files if file["size"] < MAX_SIDECAR_BYTES and split_key(file["id"])[0] in keys]
    probed = _read_sidecar_files(root, names[:: len(names) // PROBE_COUNT + 1], data)
    if not any(isinstance(annotation, dict) and annotation for annotation in probed.values()):
        return images
    sidecars = probed | _read_sidecar_files(root, [name for name in names if name not in probed], data)
    columns = build_annotation_columns(paths, sidecars, root, data)
    return pa.table({name: images[name] for name in images.column_names} | columns)


def _read_sidecar_files(root: Location, names: list[str], data: DataSettings) -> dict[str, Annotation | ValueError]:
    sidecars = {}
    for batch in batched(names, 1024):
        for name, response in zip(
            batch, root.read_ranges(batch, [None] * len(batch), [None] * len(batch)), strict=True
        ):
            if isinstance(response, Exception):
                with (root / name).translate_errors("read"):
                    raise response
            sidecars[name] = parse_sidecar(name, response, data)
    return sidecars
