"""Assign labelled rows to training and test sets, or to folds.

Rows that share a group, an image or a cluster of near-duplicates form a split group, which has one assignment.
Previous assignments are kept, and only new split groups are assigned.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hopool.data.labels.layouts import SPLIT_ALIASES
from hopool.data.labels.loading import Labels
from hopool.data.labels.tables import factorize_column, format_list
from hopool.errors import RequestError
from hopool.job.fingerprints import combine_hashes
from hopool.job.settings import SplitSettings
from hopool.methods.classifiers.targets import POSITIVE
from hopool.methods.numerics.arrays import Array, rank_within_strata

# A split assignment is one of these or, in k-fold cross-validation, a fold index. The values are stored. A split group
# whose rows have different previous assignments takes the lowest.
TRAIN, TEST, UNUSED, UNASSIGNED = 0, 1, 2, 127
MAX_QUANTILE_STRATA, MIN_STRATUM_ROWS = 10, 8


@dataclass(frozen=True)
class SplitIndices:
    train: Array  # row indices
    test: Array
    n_overlapping: int = 0  # test rows that are excluded because of a near-duplicate or a group in the training set


def find_split_groups(labels: Labels, content_hashes: Array) -> Array:
    """Return the id of each row's split group, which joins rows with equal `content_hashes` or `labels.groups`.

    The id is the split group's lowest content hash, so it does not depend on the order of the rows.
    """
    if labels.groups is None:
        return content_hashes
    # The graph has a node for each distinct content, and then one for each group.
    contents, content_indices = np.unique(content_hashes, return_inverse=True)
    has_group = labels.groups >= 0
    node_count = len(contents) + labels.groups.max(initial=0) + 1
    edges = content_indices[has_group], len(contents) + labels.groups[has_group]
    graph = sparse.coo_matrix((np.ones(has_group.sum(), bool), edges), (node_count, node_count))
    components = connected_components(graph, directed=False)[1]
    first_nodes = np.unique(components, return_index=True)[1]
    return contents[first_nodes[components[content_indices]]]


def compute_strata(label_matrix: sparse.csr_matrix) -> Array:
    """Return the index of each row's rarest positive class, or the class count for a row that has none.

    The strata of numeric targets are quantile ranges.
    """
    row_count, class_count = label_matrix.shape
    if label_matrix.dtype.kind == "f":
        values, count = label_matrix.toarray()[:, 0], np.clip(row_count // MIN_STRATUM_ROWS, 1, MAX_QUANTILE_STRATA)
        return np.searchsorted(np.sort(values), values) * count // max(row_count, 1)
    positives = (label_matrix == POSITIVE).astype(np.float32)
    rarity = positives.multiply(1 / np.maximum(positives.getnnz(axis=0), 1)).tocsr()
    rarity.sort_indices()
    rows = np.repeat(np.arange(row_count), np.diff(rarity.indptr))
    order = np.argsort(rarity.data, kind="stable")
    strata = np.full(row_count, class_count)
    strata[rows[order]] = rarity.indices[order]  # The last write to a row is its rarest class.
    return strata


class SplitGroups:
    """Split groups in a seeded order, with their assignments and their row counts in each stratum."""

    def __init__(self, groups: Array, strata: Array, previous: Array, seed: tuple[int, ...]) -> None:
        sort_keys, self.group_indices = np.unique(combine_hashes(groups, *seed), return_inverse=True)
        self.row_counts = sparse.csr_matrix((np.ones(len(groups), np.int32), (self.group_indices, strata)))
        self.sizes = np.bincount(self.group_indices)
        self.strata = compute_strata((self.row_counts > 0).astype(np.int8))
        self.assignments = np.full(len(sort_keys), UNASSIGNED, np.int8)
        np.minimum.at(self.assignments, self.group_indices, previous)

    def get_row_assignments(self) -> Array:
        return self.assignments[self.group_indices]

    def fill_quota(self, assignment: int, quota: int) -> None:
        """Assign unassigned groups in order, up to `quota` rows per stratum. A stratum's first group may exceed it."""
        totals = self.row_counts.T @ (self.assignments == assignment)
        pending = np.flatnonzero(self.assignments == UNASSIGNED)
        # Groups far beyond the quota rarely fit, and visiting them would be slow with millions of rows.
        for group in pending[rank_within_strata(self.strata[pending], pending) < 4 * quota + 100]:
            entries = slice(self.row_counts.indptr[group], self.row_counts.indptr[group + 1])
            strata, counts = self.row_counts.indices[entries], self.row_counts.data[entries]
            if (totals[strata] + counts <= quota).all() or totals[self.strata[group]] == 0:
                self.assignments[group] = assignment
                totals[strata] += counts

    def assign_holdout(self, test_fraction: float) -> None:
        """Bring each stratum as near to `test_fraction` as its groups allow, and leave it one training group."""
        for members in self._list_stratum_members():
            sizes, assignments = self.sizes[members], self.assignments[members]
            pending = np.flatnonzero(assignments == UNASSIGNED)
            missing_rows = test_fraction * sizes.sum() - sizes[assignments == TEST].sum()
            test_count = int((sizes[pending].cumsum() - sizes[pending] / 2 <= missing_rows).sum())
            if test_fraction > 0 and TEST not in assignments:
                test_count = max(test_count, 1)
            if TRAIN not in assignments:
                test_count = min(test_count, len(pending) - 1)
            self.assignments[members[pending]] = np.where(np.arange(len(pending)) < test_count, TEST, TRAIN)

    def assign_folds(self, fold_count: int) -> None:
        """Assign each stratum's unassigned groups round-robin, starting with the fold that has the fewest groups."""
        totals = np.bincount(self.assignments[self.assignments != UNASSIGNED], minlength=fold_count)
        for members in self._list_stratum_members():
            is_pending = self.assignments[members] == UNASSIGNED
            stratum_totals = np.bincount(self.assignments[members[~is_pending]], minlength=fold_count)
            folds = np.resize(np.lexsort((totals, stratum_totals)), is_pending.sum())
            self.assignments[members[is_pending]] = folds
            totals += np.bincount(folds, minlength=fold_count)

    def _list_stratum_members(self) -> list[Array]:
        order = np.argsort(self.strata, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.strata[order])) + 1)


def get_given_assignments(labels: Labels, settings: SplitSettings) -> Array | None:
    """Return TRAIN, TEST or UNUSED for each row, or None if the labels give no split.

    Without a set named `test`, `val` is the test set.
    """
    if labels.is_regression and (settings.train_per_class or settings.test_per_class):
        raise RequestError("split.train_per_class and test_per_class have no meaning for regression: set test_fraction")
    if labels.sets is None:
        if settings.train or settings.test:
            raise RequestError("split.train or split.test is set, but the labels have no split column or directories")
        return None
    names, name_indices = factorize_column(labels.sets)
    train = [SPLIT_ALIASES.get(name.lower(), name.lower()) for name in settings.train]
    test = [SPLIT_ALIASES.get(name.lower(), name.lower()) for name in settings.test]
    if absent := [name for name in (*train, *test) if name not in names]:
        raise RequestError(
            f"no labelled image is in the set {absent[0]!r}; the sets are {format_list(map(repr, names))}"
        )
    if not train and (unknown := [name for name in names if name not in ("train", "val", "test", *test)]):
        raise RequestError(
            f"a row's split is {unknown[0]!r}, not train, val or test: correct it, or set split.train and split.test"
        )
    test = test or [str(name) for name in ("test", "val") if name in names and name not in train][:1]
    train = train or [name for name in ("train", "val") if name not in test]
    if shared := sorted(set(train) & set(test)):
        raise RequestError(f"split.train and split.test name the same set, {shared[0]!r}")
    if not test and not settings.train:
        return None
    if settings.folds:
        raise RequestError("split.folds would mix the given training and test sets: remove split.folds or the split")
    assignments = [TRAIN if name in train else TEST if name in test else UNUSED for name in names]
    return np.array(assignments, np.int8)[name_indices]


def get_validation_mask(labels: Labels, train: Array) -> Array:
    """Return a mask of the rows that are in `train` and in a given split's `val` set."""
    if labels.sets is None:
        return np.zeros(len(labels.images), bool)
    names, name_indices = factorize_column(labels.sets)
    return np.array([name == "val" for name in names])[name_indices] & np.isin(np.arange(len(name_indices)), train)


def assign_rows(
    labels: Labels, groups: Array, previous: Array, settings: SplitSettings, seed: tuple[int, ...]
) -> Array:
    """Return each row's split assignment. `previous` is UNASSIGNED for a row that has no stored assignment."""
    strata = compute_strata(labels.matrix)
    quotas = {TRAIN: settings.train_per_class, TEST: settings.test_per_class}
    if (given := get_given_assignments(labels, settings)) is not None:
        assignments = np.full(len(groups), UNUSED, np.int8)
        for assignment, quota in quotas.items():
            rows = np.flatnonzero(given == assignment)
            if quota and len(rows):
                retained = np.where(previous[rows] == assignment, assignment, UNASSIGNED)
                split_groups = SplitGroups(groups[rows], strata[rows], retained, seed)
                split_groups.fill_quota(assignment, quota)
                rows = rows[split_groups.get_row_assignments() == assignment]
            assignments[rows] = assignment
        return assignments
    split_groups = SplitGroups(groups, strata, release_unused(previous, settings), seed)
    if settings.folds:
        split_groups.assign_folds(settings.folds)
    elif any(quotas.values()):
        for assignment, quota in quotas.items():
            if quota:
                split_groups.fill_quota(assignment, quota)
        remainder = next((assignment for assignment, quota in quotas.items() if not quota), UNUSED)
        split_groups.assignments[split_groups.assignments == UNASSIGNED] = remainder
    else:
        split_groups.assign_holdout(settings.test_fraction)
    return split_groups.get_row_assignments()


def release_unused(assignments: Array, settings: SplitSettings) -> Array:
    """Replace UNUSED with UNASSIGNED, so that a quota can take those rows. With folds, that value is a fold index."""
    return assignments if settings.folds else np.where(assignments == UNUSED, UNASSIGNED, assignments)


def get_split_indices(labels: Labels, groupings: Sequence[Array], assignments: Array, fold: int | None) -> SplitIndices:
    """Return the rows of one split, without the test rows that share an id with a training row in any grouping."""
    is_train = assignments == TRAIN if fold is None else assignments != fold
    is_test = assignments == (TEST if fold is None else fold)
    check_trainable(labels, np.flatnonzero(is_train))
    is_overlapping = is_test & np.any([np.isin(ids, ids[is_train]) for ids in groupings], axis=0)
    return SplitIndices(np.flatnonzero(is_train), np.flatnonzero(is_test & ~is_overlapping), int(is_overlapping.sum()))


def check_trainable(labels: Labels, rows: Array) -> None:
    """Raise `RequestError` unless a model can be trained on `rows`."""
    if labels.is_regression:
        if len(np.unique(labels.matrix[rows].toarray())) < 2:
            raise RequestError(
                f"a regression needs two different values or more among its {len(rows)} training targets"
            )
        return
    if len(labels.classes) < (1 if labels.multi_label else 2):
        raise RequestError(
            f"a classifier needs two classes or more, and the labels have only {format_list(labels.classes) or 'none'}"
        )
    positive_counts = (labels.matrix[rows] == POSITIVE).getnnz(axis=0)
    if not positive_counts.all() and not labels.multi_label:
        missing = format_list(repr(labels.classes[index]) for index in np.flatnonzero(positive_counts == 0))
        raise RequestError(f"there is no usable training image of class {missing}: add some, or remove the class")
    if len(rows) < 2:
        raise RequestError(f"a classifier needs two training images or more; got {len(rows)}")
