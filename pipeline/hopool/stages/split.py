"""The splits of a run. They are stored, so that an image keeps its assignment as others are added and removed."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import find_indices, parse_parquet, serialize_parquet
from hopool.data.splits import (
    TEST,
    TRAIN,
    UNASSIGNED,
    SplitGroups,
    SplitIndices,
    assign_rows,
    compute_strata,
    find_split_groups,
    get_split_indices,
    release_unused,
)
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint, dump_for_fingerprint
from hopool.methods.numerics.arrays import Array
from hopool.stages.context import LabelledRun
from hopool.stages.suggestions import CHOSEN, RANDOM

SCHEMA = pa.schema({"id": pa.string(), "digest": pa.uint64(), "place": pa.int8()})
MIN_RETAINED_TEST_FRACTION = 2 / 3  # of a stored test set, after new groups and links are applied


def iter_splits(run: LabelledRun) -> Iterator[tuple[str, SplitIndices]]:
    """Yield each split's key and rows. K-fold splits are followed by one with every row, for the saved model."""
    job, source, labels = run.job, run.source, run.labels
    current = pa.table({"id": source.ids.take(labels.images), "digest": source.digests[labels.images]})
    for repeat in range(job.split.repeats):
        key = _select_split_key(run, repeat)
        file = run.cache / f"{key}.parquet"
        stored = None if run.relearn else _read_stored_split(run, file)
        previous, absent = _match_stored_rows(current, stored)
        assignments, splits = _draw_splits(run, previous, repeat)
        if stored and not run.is_split_given:
            _check_test_size(run, previous, splits, repeat)
        if (assignments != previous).any():
            # Absent images stay in the file, as they may come back.
            file.write_bytes(
                serialize_parquet(pa.concat_tables([current.append_column("place", [assignments]), *absent]))
            )
        yield from ((f"{key}-{fold}", split) for fold, split in splits.items())
    if job.split.folds:
        yield f"all-{job.seed}", SplitIndices(np.arange(len(current)), np.arange(0))


def _select_split_key(run: LabelledRun, repeat: int) -> str:
    """Return the key of a stored split. A run that has only a split drawn without near-duplicates keeps that one."""
    settings = dump_for_fingerprint(run.job.split, exclude={"repeats"})
    ungrouped_key = compute_fingerprint("split", settings, run.job.seed, repeat)
    if not run.job.split.group_near_duplicates:
        return ungrouped_key
    grouped_key = compute_fingerprint("split", settings, run.job.seed, repeat, "group_near_duplicates")
    stored_keys = (key for key in (grouped_key, ungrouped_key) if (run.cache / f"{key}.parquet").get_version())
    return grouped_key if run.relearn else next(stored_keys, grouped_key)


def _read_stored_split(run: LabelledRun, file: Location) -> pa.Table | None:
    """Return None if `file` is missing or corrupt. A vocabulary that saw a new test image is then learnt again."""
    content = file.read_bytes()
    table = parse_parquet(content)
    if table is not None and table.schema.equals(SCHEMA):
        return table
    if content is not None:
        run.context.add_note(f"{file} is corrupt, so the split is drawn again: it differs if the images have changed")
    return None


def _match_stored_rows(current: pa.Table, stored: pa.Table | None) -> tuple[Array, list[pa.Table]]:
    """Return the stored assignment of each current row, and a list of at most one table of the other stored rows."""
    previous = np.full(len(current), UNASSIGNED, np.int8)
    if not stored:
        return previous, []
    is_absent = np.ones(len(stored), bool)
    for column in current.column_names:  # An image keeps its assignment when it is renamed or edited.
        indices = find_indices(current[column], stored[column])
        previous = np.minimum(previous, np.append(stored["place"], np.int8(UNASSIGNED))[indices])
        is_absent[indices[indices >= 0]] = False
    return previous, [stored.filter(is_absent)]


def _draw_splits(run: LabelledRun, previous: Array, repeat: int) -> tuple[Array, dict[int | None, SplitIndices]]:
    """Return the assignments that extend `previous`, and the split of each fold, or of None without folds."""
    labels, settings, seed = run.labels, run.job.split, (run.job.seed, repeat)
    previous = _assign_suggested_rows(run, previous)
    assignments = assign_rows(labels, run.groups, previous, settings, seed)
    label_groups = find_split_groups(labels, run.source.digests[labels.images])
    if not run.is_split_given:
        # A new link moves no stored row, since a row that changed its fold would invalidate that fold's vocabulary.
        # The linked test rows are excluded instead.
        strata = np.zeros(len(previous), int)
        retained = SplitGroups(label_groups, strata, release_unused(previous, settings), seed).get_row_assignments()
        assignments = np.where(retained == UNASSIGNED, assignments, retained)
    groupings = [label_groups, run.near_duplicates.cluster_ids]
    folds = range(settings.folds) if settings.folds else [None]
    return assignments, {fold: get_split_indices(labels, groupings, assignments, fold) for fold in folds}


def _assign_suggested_rows(run: LabelledRun, previous: Array) -> Array:
    """In the default split, train on the images that `hopool suggest` chose, and test on its random sample alone."""
    if not run.has_default_split or not run.origins.any():
        return previous
    strata, is_random = compute_strata(run.labels.matrix), run.origins == RANDOM
    is_test = is_random & np.isin(strata, strata[~is_random])  # A class that only the sample has needs training rows.
    is_train = ~is_random if is_test.any() else run.origins == CHOSEN
    return np.where(previous == UNASSIGNED, np.select([is_test, is_train], [TEST, TRAIN], UNASSIGNED), previous).astype(
        np.int8
    )


def _check_test_size(run: LabelledRun, previous: Array, splits: dict[int | None, SplitIndices], repeat: int) -> None:
    """Refuse a stored split whose test set has become much smaller than it was, and than a new split's would be."""
    test_count = min(len(split.test) for split in splits.values())
    stored_count = min(np.count_nonzero(previous == (TEST if fold is None else fold)) for fold in splits)
    if test_count >= MIN_RETAINED_TEST_FRACTION * stored_count:
        return
    new_splits = _draw_splits(run, np.full_like(previous, UNASSIGNED), repeat)[1]
    if test_count < MIN_RETAINED_TEST_FRACTION * min(len(split.test) for split in new_splits.values()):
        raise RequestError(
            f"only {test_count:,} of the {stored_count:,} test images of the stored split have no group or "
            "near-duplicate in its training set: pass --relearn to draw a new split and learn the vocabulary again"
        )
