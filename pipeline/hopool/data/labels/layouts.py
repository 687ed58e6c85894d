"""What the directories of a source say about each image: its split, its class and its subdirectory."""

import re
from collections import Counter, defaultdict
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.masks import find_masks, find_nested_copies
from hopool.data.labels.tables import build_column, factorize_column, get_directories, match_cells
from hopool.methods.numerics.arrays import Array

SPLIT_ALIASES = {"train": "train", "training": "train", "trainval": "train", "test": "test", "testing": "test"}
SPLIT_ALIASES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")

_DIRECTORY_SPLITS = SPLIT_ALIASES | {"eval": "val", "evaluation": "val"}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_DIRECTORY_SPLITS)})(?:[\W_]?(?:set|data|images))?(?![a-z])")
_UNLABELLED = re.compile(r"(?i)(.*[\W_])?(pred(ict(ions?)?)?|unlabell?ed|inference)([\W_\d].*)?")
_GENERIC = re.compile(r"(?i)(jpeg)?images?|imgs?|jpe?g|png|data")
_SHARD = re.compile(r"(?i)(.*[\W_])?(shard|part|batch|chunk|fold(er)?|dir|archive|images?|imgs?|data)[\W_]?\d+")
_PATIENT = re.compile(r"(?i)(patient|case|donor|slide|specimen)[-_ ]?\d+")
_ARCHIVE = re.compile(r"(?i)\.(tar|zip|parquet)$")

type Path = tuple[str, ...]  # directory names, outermost first


@lru_cache(4096)
def parse_split_name(name: str) -> tuple[str, str]:
    """Return the split that a file or directory name contains, or "", and the name's other letters.

    >>> parse_split_name("seg_train"), parse_split_name("TestSet2"), parse_split_name("contest")
    (('train', 'seg'), ('test', ''), ('', 'contest'))
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    splits = {_DIRECTORY_SPLITS[word] for word in _SPLIT_WORD.findall(words)}
    return splits.pop() if len(splits) == 1 else "", re.sub(r"[\W\d_]", "", _SPLIT_WORD.sub("", words))


class Layout:
    """The roles of a source's directory levels. Each column has a cell for every image, "" where it has no value."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids

    @cached_property
    def is_mask(self) -> Array:
        return find_masks(self.ids)

    @property
    def directory_names(self) -> list[str]:
        return self._all_directories[0]

    @cached_property
    def is_copy(self) -> Array:
        # Split directories may repeat the class directories beside them, and are then the ones to use.
        names = [name for name in self.directory_names if not _SPLIT_WORD.search(name.lower())]
        return find_nested_copies(self.ids, names)

    @cached_property
    def splits(self) -> pa.Array | None:
        """The split directory of each image, if there are two splits or more."""
        if not match_cells(build_column(self.directory_names), "|".join(_DIRECTORY_SPLITS)).any():
            return None
        splits = self._split_paths[0]
        return self._expand_to_images(splits) if len(set(splits) - {""}) > 1 else None

    @cached_property
    def classes(self) -> pa.Array:
        return self._expand_to_images([path[0].strip() if path else "" for path in self._class_paths])

    @cached_property
    def subdirectories(self) -> pa.Array:
        return self._expand_to_images([path[1] if len(path) > 1 else "" for path in self._class_paths])

    @cached_property
    def class_count(self) -> int:
        return len({path[0] for path in self._class_paths if path})

    def list_subdirectories(self) -> dict[tuple[str, str], set[str]]:
        """Return the subdirectories of each (split, class). "" stands for images directly in the class directory."""
        subdirectories = defaultdict(set)
        for split, path in zip(self._split_paths[0], self._class_paths, strict=True):
            if path:
                subdirectories[split, path[0]].add(path[1] if len(path) > 1 else "")
        return subdirectories

    @cached_property
    def _all_directories(self) -> tuple[list[str], Array]:
        return factorize_column(get_directories(self.ids))

    @cached_property
    def _directories(self) -> tuple[list[str], Array]:
        """The directories that hold samples, and each image's index among them: -1 if it is not a sample."""
        names, indices = self._all_directories
        is_sample = ~(self.is_mask | self.is_copy)
        is_used = np.bincount(indices[is_sample], minlength=len(names)) > 0
        used_names = [names[index] for index in np.flatnonzero(is_used)]
        return used_names, np.where(is_sample, (is_used.cumsum() - 1)[indices], -1)

    def _expand_to_images(self, values: list[str]) -> pa.Array:
        return build_column(["", *values]).take(self._directories[1] + 1)

    @cached_property
    def _split_paths(self) -> tuple[list[str], list[Path]]:
        """Each directory's split, and its path without the split and without wrapper directories."""
        paths = [_parse_path(directory) for directory in self._directories[0]]
        paths = _remove_generic_directories(paths)
        splits, paths = _extract_splits(_remove_shared_directories(paths, [""] * len(paths)))
        return splits, _remove_shared_directories(paths, splits)

    @cached_property
    def _class_paths(self) -> list[Path]:
        """Each directory's path from its class down."""
        paths = _remove_index_level(self._split_paths[1])
        archives = _get_archive_classes(self._directories[0])
        if len(set(paths)) == 1 and len(set(archives) - {""}) > 1:
            paths = [()] * len(paths)
        paths = [path or (archive,) if path or archive else () for path, archive in zip(paths, archives, strict=True)]
        if self._has_numbered_shards({path[0] for path in paths if path}):
            return [()] * len(paths)
        return [(*path[:1], *(name for name in path[1:] if not _SHARD.fullmatch(name))) for path in paths]

    def _has_numbered_shards(self, names: set[str]) -> bool:
        """Classes may be numbered too, but their sizes differ and their files are not numbered across classes."""
        if len(names) < 2 or not all(re.fullmatch(r"\d{3,}", name) for name in names) or int(min(names)) > 0:
            return False
        sizes = Counter(np.bincount(self._directories[1] + 1)[1:].tolist())
        has_equal_sizes = len(min(names)) > 3 and sizes[max(sizes)] >= max(2, sizes.total() - 1)
        sample = self.ids[:: len(self.ids) // 100 + 1].to_pylist()
        return has_equal_sizes or all(re.search(r"(?:^|/)(\d+)/\1\d*\.[^/]+$", image_id) for image_id in sample)


def _parse_path(directory: str) -> Path:
    """A URL's host is not a directory, nor is an archive unless its name contains a split."""
    names = [name for name in directory.split("/")[3 if "://" in directory else 0 :] if name]
    return tuple(_ARCHIVE.sub("", name) for name in names if not _ARCHIVE.search(name) or parse_split_name(name)[0])


def _get_archive_classes(directories: list[str]) -> list[str]:
    """Return the name of each directory's innermost archive, or "" if it has none or that archive is a shard."""
    matches = [re.search(r"(?i)(?:.*/)?([^/]+)\.(tar|zip)(?:/|$)", directory) for directory in directories]
    names = [match[1] if match and _is_class_archive(match[1], match[2]) else "" for match in matches]
    is_tar = [bool(match and match[2].lower() == "tar") for match in matches]
    # Tar shards differ only in their numbers. So do WordNet ids, which name ImageNet's classes.
    tar_names = {name for name, flag in zip(names, is_tar, strict=True) if flag and name}
    if len({name if re.fullmatch(r"n\d{8}", name) else re.sub(r"\d+", "", name) for name in tar_names}) < 2:
        return ["" if flag else name for name, flag in zip(names, is_tar, strict=True)]
    return names


def _is_class_archive(name: str, suffix: str) -> bool:
    is_shard = _SHARD.fullmatch(name) or (suffix.lower() == "tar" and re.search(r"(^|[\W_])0\d{3,}$", name))
    return not (is_shard or _GENERIC.fullmatch(name) or parse_split_name(name)[0])


def _remove_generic_directories(paths: list[Path]) -> list[Path]:
    """Remove each only child that has a name such as `images`, or that repeats its parent's name or split."""
    children = defaultdict(set)
    for path in paths:
        for level, name in enumerate(path):
            children[path[:level]].add(name)

    def is_generic(parent: Path, name: str) -> bool:
        split = parse_split_name(parent[-1])[0] if parent else ""
        return bool(_GENERIC.fullmatch(name) or parent[-1:] == (name,) or split == parse_split_name(name)[0] != "")

    parents = {parent for parent, names in children.items() if len(names) == 1 and is_generic(parent, *names)}
    return [tuple(name for level, name in enumerate(path) if path[:level] not in parents) for path in paths]


def _remove_shared_directories(paths: list[Path], splits: list[str]) -> list[Path]:
    """Remove leading directories while each split has only one, and a deeper level exists."""
    while max(map(len, paths), default=0) > 1:
        first_names = {(split, path[0]) for split, path in zip(splits, paths, strict=True) if path}
        if len(first_names) > len(dict(first_names)):
            break
        paths = [path[1:] for path in paths]
    return paths


def _extract_splits(paths: list[Path]) -> tuple[list[str], list[Path]]:
    """Remove the level that names the splits. Directories beside the splits get an empty path."""
    for level in range(max(map(len, paths), default=0)):
        if splits := _get_level_splits(paths, level):
            names = [splits.get(path[level], "") if len(path) > level else "" for path in paths]
            return names, [p[:level] + p[level + 1 :] if name else () for name, p in zip(names, paths, strict=True)]
    return [""] * len(paths), paths


def _get_level_splits(paths: list[Path], level: int) -> dict[str, str]:
    """Return {directory name: split} if `level` names the splits. Beside `bus/`, `train/` is a class."""
    deep_paths = [path for path in paths if len(path) > level]
    names = {path[level] for path in deep_paths}
    parsed = {name: parse_split_name(name) for name in names if parse_split_name(name)[0]}
    splits = {name: split for name, (split, _) in parsed.items()}
    has_several = len(set(splits.values())) > 1
    if all(name in splits or _UNLABELLED.fullmatch(name) for name in names):
        if level == 0:
            return splits if has_several or len(set(parsed.values())) == 1 else {}
        has_one_parent = len({path[:level] for path in deep_paths}) == 1
        return splits if has_several and (has_one_parent or len(deep_paths) == sum(map(bool, paths))) else {}
    # Among other directories, the training directory must hold classes, and the other splits be named like it.
    nested_names = {path[0] for path in deep_paths if level == 0 and len(path) > 1}
    affixes = {affix for name, (split, affix) in parsed.items() if split == "train" and name in nested_names}
    splits = {name: split for name, (split, affix) in parsed.items() if affixes and affix in ("", *affixes)}
    return splits if len(set(splits.values())) > 1 else {}


def _remove_index_level(paths: list[Path]) -> list[Path]:
    """Remove a first level of shards (`part1/cat/`), of patients (`patient1/ill/`) or of initials (`c/cat/`)."""
    filled = [path for path in paths if path]
    is_sharded = all(_SHARD.fullmatch(path[0]) for path in filled)
    is_by_patient = all(len(path) > 1 and _PATIENT.fullmatch(path[0]) for path in filled)
    is_by_initial = all(
        len(path) > 1 and len(path[0]) == 1 and re.match(rf"(?i){re.escape(path[0])}\D\D", path[1]) for path in filled
    )
    return [path[1:] for path in paths] if is_sharded or is_by_patient or is_by_initial else paths


def extract_pattern_columns(ids: pa.Array, pattern: str | None) -> dict[str, pa.Array]:
    """Return a column for each named group of `pattern`, which is searched in each id."""
    if pattern is None:
        return {}
    expression = re.compile(pattern)
    columns: dict[str, list[str]] = {name: [] for name in expression.groupindex}
    for match in map(expression.search, ids.to_pylist()):
        for name, cells in columns.items():
            cells.append((match and match[name]) or "")
    return {name: pc.utf8_trim_whitespace(build_column(cells)) for name, cells in columns.items()}
