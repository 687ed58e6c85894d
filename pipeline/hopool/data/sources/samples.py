"""Samples of several files: the channels of one image, and the images of one group. `data.path_pattern` finds them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hopool.data.sources.base import Row
from hopool.data.sources.large_files import LARGE_FILE_BYTES
from hopool.data.sources.reading import iter_contents
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes, compute_digest
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

MAX_LINKING_COPIES = 5  # An image with more copies is a placeholder, which shows no relation between its groups.
MAX_SECTION_IMAGES = 256
MAX_SECTION_BYTES = 256 * 2**20


@dataclass(frozen=True)
class SampleIndex:
    """Which files of a catalogue form each sample."""

    ids: pa.Array  # each sample's group name, or the id of its first channel
    files: Array  # catalogue indices, sorted by sample, image and channel
    offsets: Array  # sample i has files[offsets[i]:offsets[i + 1]]
    images: Array  # for each of `files`, a number that the channels of one image share
    channels: pa.Array  # for each of `files`, its channel's name, or ""
    file_samples: Array  # each catalogue row's sample, or -1
    notes: tuple[str, ...]

    @property
    def first_files(self) -> Array:
        return self.files[self.offsets[:-1]]

    def locate_files(self, samples: Array) -> tuple[Array, Array]:
        """Return the positions in `files` of the files of `samples`, and the offsets of each sample among them."""
        counts = self.offsets[samples + 1] - self.offsets[samples]
        offsets = np.append(0, counts.cumsum())
        return np.repeat(self.offsets[samples] - offsets[:-1], counts) + np.arange(offsets[-1]), offsets

    def sum_by_sample(self, file_values: Array) -> Array:
        return np.add.reduceat(file_values[self.files], self.offsets[:-1])

    def combine_digests(self, file_digests: Array) -> Array:
        """Return a digest of each sample's content and channel names, or 0 if a file's digest is 0."""
        image_hashes, offsets = self._hash_images(file_digests)
        digests = np.add.reduceat(image_hashes, offsets) | np.uint64(1)
        return np.where(self.sum_by_sample(file_digests == 0), np.uint64(0), digests)

    def join_clusters(self, file_digests: Array, samples: Array, cluster_ids: Array) -> Array:
        """Return the `cluster_ids` of `samples`, with the lowest id for clusters that share an identical image."""
        image_hashes, offsets = self._hash_images(file_digests)
        _, contents, counts = np.unique(image_hashes, return_inverse=True, return_counts=True)
        members = sparse.csr_matrix((counts[contents] <= MAX_LINKING_COPIES, contents, [*offsets, len(contents)]))
        ids, clusters = np.unique(cluster_ids, return_inverse=True)
        members = sparse.csr_matrix((np.ones(len(samples)), (clusters, np.arange(len(samples))))) @ members[samples]
        components = connected_components(members @ members.T, directed=False)[1]
        return ids[np.unique(components, return_index=True)[1]][components[clusters]]

    def _hash_images(self, file_digests: Array) -> tuple[Array, Array]:
        """Return a hash of each image, and the index of each sample's first image."""
        channels = self.channels.dictionary_encode()
        name_hashes = np.array([compute_digest(name.encode()) for name in channels.dictionary.to_pylist()], np.uint64)
        hashes = combine_hashes(file_digests[self.files], name_hashes[np.array(channels.indices)])
        is_first = np.diff(self.images, prepend=-1) != 0
        image_hashes = combine_hashes(np.add.reduceat(hashes, np.flatnonzero(is_first)), 0)
        return image_hashes, is_first.cumsum()[self.offsets[:-1]] - 1


def index_samples(ids: pa.Array, data: DataSettings) -> SampleIndex | None:
    """Return the samples of the files `ids`, or None if `data` makes each file a sample."""
    if not data.combines_files:
        return None
    if data.label_level == "group" and "group" not in data.pattern_groups:
        raise RequestError(
            "data.label_level = group needs a data.path_pattern with the named group `group`, "
            r"such as (?P<group>[A-P]\d\d) for wells or (?P<group>[^/]+)/[^/]+$ for directories"
        )
    roles = ["group"] * (data.label_level == "group") + ["channel"] * data.has_channel_files
    matches = list(map(re.compile(data.path_pattern or "").search, ids.to_pylist()))
    is_matched = np.array([bool(match and all(match[role] for role in roles)) for match in matches])
    if not is_matched.any():
        raise RequestError(
            f"data.path_pattern = {data.path_pattern} finds a {' and a '.join(roles)} in no id; "
            f"ids look like {ids[0].as_py()!r}"
        )
    files = np.flatnonzero(is_matched)
    matched: list[Any] = [matches[index] for index in files]
    channels = pa.array([match["channel"] if data.has_channel_files else "" for match in matched])
    images = samples = _number_images(matched) if data.has_channel_files else np.arange(len(files))
    names, notes = ids.take(files), []
    if data.label_level == "group":
        names = pa.array([match["group"].strip() for match in matched])
        samples = np.array(names.dictionary_encode().indices)
        notes += _describe_repeated_names(matched)
    if len(unmatched := ids.filter(~is_matched)):
        notes.append(f"{len(unmatched):,} files are not read: data.path_pattern omits them, such as {unmatched[0]}")
    order = np.lexsort((np.array(pc.rank(channels)), images, samples))
    offsets = np.append(0, np.bincount(samples).cumsum())
    file_samples = np.full(len(ids), -1)
    file_samples[files] = samples
    sample_ids = names.take(order[offsets[:-1]])
    return SampleIndex(sample_ids, files[order], offsets, images[order], channels.take(order), file_samples, (*notes,))


def _number_images(matches: list[re.Match[str]]) -> Array:
    """The ids of an image's files are equal but for the channel or, if no two are, up to the end of the match.

    The second rule serves microscopes that append a unique suffix to each file.
    """
    for is_truncated in (False, True):
        keys = [
            f"{match.string[: match.start('channel')]}\0"
            f"{match.string[match.end('channel') : match.end() if is_truncated else None]}"
            for match in matches
        ]
        images = np.array(pa.array(keys).dictionary_encode().indices)
        if images.max() + 1 < len(images):
            break
    return images


def _describe_repeated_names(matches: list[re.Match[str]]) -> list[str]:
    """Well names repeat on every plate, so a pattern that omits the plate merges unrelated wells."""
    first_ids: dict[tuple[str, str], str] = {}
    for match in matches:
        first_id = first_ids.setdefault((match["group"], match.string.rpartition("/")[2]), match.string)
        if first_id != match.string:
            return [
                f"{first_id} and {match.string} are both in the group {match['group']!r}; if their directories are "
                "different plates or patients, include the directory in the group of data.path_pattern"
            ]
    return []


@dataclass(frozen=True)
class Sample:
    """The content of a sample, whose files are read on demand."""

    root: Location
    images: list[list[Row]]  # the catalogue rows of each image's files
    section: tuple[int, int] = (0, 1)  # (i, n): only the i-th of n equal ranges of each image's tiles

    @classmethod
    def from_row(cls, root: Location, row: Row) -> Self:
        """`row` is a file's, or has its files in the column `files`."""
        images = groupby(row.get("files", [row]), lambda file: file.get("image"))
        return cls(root, [list(files) for _, files in images])

    def read_images(self, indices: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """Yield the id and the content of each image. That of channel files is a dict by channel name."""
        images = [self.images[index] for index in indices]
        contents = iter_contents(self.root, list(chain.from_iterable(images)))
        for files in images:
            channels = [(file.get("channel", ""), next(contents)) for file in files]
            yield files[0]["id"], ChannelFiles(channels) if channels[0][0] else channels[0][1]

    def split_sections(self, is_tiled: bool) -> list[Self]:
        """Divide the sample into sections that each take one task a few minutes at most."""
        sections: list[Self] = []
        small_images, byte_count = [], 0
        for files in self.images:
            size = sum(file["size"] for file in files)
            if is_tiled and max(file["size"] for file in files) > LARGE_FILE_BYTES:
                count = -(-size // LARGE_FILE_BYTES)
                sections += [replace(self, images=[files], section=(index, count)) for index in range(count)]
                continue
            small_images.append(files)
            byte_count += size
            if len(small_images) == MAX_SECTION_IMAGES or byte_count >= MAX_SECTION_BYTES / (16 if is_tiled else 1):
                sections.append(replace(self, images=small_images))
                small_images, byte_count = [], 0
        return sections + [replace(self, images=small_images)] * bool(small_images)


class ChannelFiles(list[tuple[str, Any]]):
    """The name and the content of each channel of one image. A name that repeats makes the image fail."""
