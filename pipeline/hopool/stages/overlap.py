"""Store a model's training sketches and groups, and find the images of another source that overlap with them."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hopool.data.labels.loading import Labels
from hopool.data.splits import find_split_groups
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import VERSIONS, combine_hashes, compute_fingerprint
from hopool.methods.numerics.arrays import Array, split_range
from hopool.models.model import Model
from hopool.stages.links import load_or_find_links
from hopool.stages.near_duplicates import NearDuplicates
from hopool.stages.scan import Source
from hopool.stages.sketches import SketchFile, compute_sketch_key, get_sketch_dtype, iter_sketches

FILE_NAME = "training_images.parquet"
ROW_GROUP_LENGTH = 8192
SKETCH_VERSION = str(VERSIONS["sketches"]).encode()


def save_training_images(model: Model, labels: Labels, near_duplicates: NearDuplicates) -> None:
    """Write a row for each image that `model` was trained on and each of its groups, unless the file is current."""
    contents = near_duplicates.content_indices
    group_hashes = np.zeros(len(contents), np.uint64) if labels.group_hashes is None else labels.group_hashes
    rows = np.unique(combine_hashes(near_duplicates.digests[contents], group_hashes), return_index=True)[1]
    rows = rows[np.isin(near_duplicates.digests[contents[rows]], model.trained_on)]
    contents = contents[rows]
    columns = {
        "digest": near_duplicates.digests[contents],
        "group_hash": group_hashes[rows],
        "cut_score": near_duplicates.clusters.cut_scores[contents],
    }
    key = compute_fingerprint("sketches", compute_sketch_key(near_duplicates.job), *columns.values()).encode()
    if _read_key(model.location / FILE_NAME) == key:
        return
    sketches, table = near_duplicates.sketches, pa.table(columns)
    sketch_field = pa.field("sketch", pa.binary(sketches.dtype.itemsize))
    schema = table.schema.append(sketch_field).with_metadata({"key": key, "sketch_version": SKETCH_VERSION})
    with (
        (model.location / FILE_NAME).open_atomic() as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for span in split_range(0, len(table), ROW_GROUP_LENGTH):
            batch = sketches[contents[span]]
            column = pa.Array.from_buffers(sketch_field.type, len(batch), [None, pa.py_buffer(batch.view(np.uint8))])
            writer.write_table(table[span].append_column(sketch_field, column))


def find_overlapping_rows(model: Model, source: Source, labels: Labels, rows: Array, identical_only: bool) -> Array:
    """Return a mask of the `rows` of `labels` that have a copy, a near-duplicate or a group in the training set.

    A model of format 1 has no `FILE_NAME`, so only the digests of its training files are compared.
    """
    digests = source.ensure_digests(labels.images)
    groups = find_split_groups(labels, digests)
    is_overlapping = np.isin(groups[rows], groups[np.isin(digests, model.trained_on)])
    file = model.location / FILE_NAME
    if file.get_version() is None:
        source.context.add_note(
            f"the model has no {FILE_NAME}, so only identical files and their groups are recognized as seen in "
            "training; running its job again adds that file"
        )
        return is_overlapping
    training = pa.Table.from_batches(_iter_batches(file, ["group_hash", "cut_score"]))
    if labels.group_hashes is not None:
        group_hashes = labels.group_hashes[rows]
        is_overlapping |= (group_hashes != 0) & np.isin(group_hashes, training["group_hash"])
    if not is_overlapping.all():
        images = labels.images[rows[~is_overlapping]]
        cut_scores = np.array(training["cut_score"])
        is_overlapping[~is_overlapping] = _find_linked_images(model, source, images, cut_scores, identical_only)
    return is_overlapping


def _find_linked_images(model: Model, source: Source, images: Array, cut_scores: Array, identical_only: bool) -> Array:
    """Return a mask of the `images` whose link to a training image is stronger than that image's cut score."""
    digests, first_rows, content_indices = np.unique(source.digests[images], return_index=True, return_inverse=True)
    training_count, identity = len(cut_scores), (str(_read_key(model.location / FILE_NAME)), digests)
    load_sketches = partial(_load_sketches, model, training_count, source, images[first_rows])
    links = load_or_find_links(
        source, identity, load_sketches, identical_only=identical_only, reference_count=training_count
    )
    crossing = links[links["first"] < training_count]
    is_linked = np.zeros(training_count + len(digests), bool)
    is_linked[crossing["second"][crossing["score"] > cut_scores[crossing["first"]]]] = True
    # Of new images with identical pixels, only the first was searched for.
    identical = links[links["first"] >= training_count]
    is_linked[identical["second"]] = is_linked[identical["first"]]
    return is_linked[training_count + content_indices]


def _load_sketches(model: Model, training_count: int, source: Source, images: Array) -> SketchFile:
    """Return the sketches of the model's training images, followed by those of `images`."""
    sketches = SketchFile(get_sketch_dtype(model.job), training_count + len(images))
    start = 0
    for batch in _iter_batches(model.location / FILE_NAME, ["sketch"]):
        column = batch["sketch"]
        sketches[start : start + len(batch)] = np.frombuffer(column.buffers()[1], sketches.dtype, len(batch))
        start += len(batch)
    for indices, new_sketches in iter_sketches(source, model.job, images):
        sketches[training_count + indices] = new_sketches
    return sketches


def _read_key(file: Location) -> bytes | None:
    if file.get_version() is None:
        return None
    with file.translate_errors("read"), file.open_binary() as stream:
        try:
            return (pq.read_schema(stream).metadata or {}).get(b"key")
        except (pa.ArrowException, OSError):
            return None


def _iter_batches(file: Location, columns: list[str]) -> Iterator[pa.RecordBatch]:
    with file.translate_errors("read"), file.open_binary() as stream:
        try:
            reader = pq.ParquetFile(stream, page_checksum_verification=True)
            if reader.metadata.metadata.get(b"sketch_version") != SKETCH_VERSION:
                raise RequestError(f"{file} has the sketches of another version of hopool: run the job again")
            for row_group in range(reader.num_row_groups):
                yield from reader.read_row_group(row_group, columns).to_batches()
        except (pa.ArrowException, OSError) as error:
            raise RequestError(f"{file} cannot be read ({error}): delete it and run the job again") from None
