"""Seeded orders of a source's images, in which a sample is cheap to read."""

import numpy as np

from hopool.data.sources.catalogue import find_indices, parse_parquet
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes, compute_digest
from hopool.methods.numerics.arrays import Array
from hopool.stages.scan import Source
from hopool.store.directories import OutputDirectory

ARCHIVE_RUN_LENGTH = 32  # Consecutive images of an archive stay together in a shuffle, so one request fetches them.


def compute_shuffle_keys(source: Source, images: Array) -> Array:
    """Return the keys by which `images` are sorted in a new store, so that any of its shards is a sample."""
    run_length = ARCHIVE_RUN_LENGTH if source.images["archive"][0].as_py() >= 0 else 1
    return combine_hashes((images // run_length).astype(np.uint64), 0)


def hash_ids(source: Source, images: Array, seed: int) -> Array:
    """Return random keys that need no file to be read, and that do not change as other images are added."""
    ids = source.ids.take(images).to_pylist()
    return combine_hashes(np.array([compute_digest(name.encode()) for name in ids], np.uint64), seed)


def sample_images(source: Source, store: Location, images: Array, count: int, seed: int) -> Array:
    """Return `count` of `images`: complete shards of `store` first, and then images that are not encoded yet."""
    if len(images) <= count:
        return images
    shard_rows = (OutputDirectory(store, "store").read_marker() or {}).get("shard_rows", 1)
    stored = parse_parquet((store / "records/rows.parquet").read_bytes())
    rows = find_indices(source.ids.take(images), stored["id"]) if stored else np.full(len(images), -1)
    is_new = rows < 0
    sort_keys = combine_hashes((rows // shard_rows).astype(np.uint64), seed)
    if (~is_new).sum() < count:
        sort_keys[is_new] = hash_ids(source, images[is_new], seed)
    return images[np.sort(np.lexsort((rows, sort_keys, is_new))[:count])]
