from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hopool import RequestError, load_job
from hopool.data.labels.loading import Labels
from hopool.data.splits import (
    TEST,
    TRAIN,
    UNASSIGNED,
    assign_rows,
    compute_strata,
    find_split_groups,
    get_split_indices,
)
from hopool.encoder.channel import plan_sample
from hopool.job.settings import SplitSettings

PROTOCOLS = [
    SplitSettings(),
    SplitSettings(train_per_class=5),
    SplitSettings(train_per_class=4, test_per_class=3),
    SplitSettings(test_per_class=4),
    SplitSettings(folds=3),
]


def build_labels(classes, **fields):
    matrix = sparse.csr_matrix(np.eye(max(classes) + 1, dtype=np.int8)[classes])
    return Labels(np.arange(len(classes)), matrix, [str(index) for index in range(matrix.shape[1])], **fields)


def draw_assignments(labels, digests, settings, previous=(), seed=0):
    previous = np.r_[previous, np.full(len(digests) - len(previous), UNASSIGNED)].astype(np.int8)
    return assign_rows(labels, find_split_groups(labels, np.uint64(digests)), previous, settings, (seed, 0))


@given(st.integers(0, 1000), st.sampled_from(PROTOCOLS))
def test_groups_and_copies_share_one_assignment_in_any_row_order(seed, settings):
    generator = np.random.default_rng(seed)
    classes = np.arange(90) % 3
    digests = generator.integers(1, 400, 90)
    groups = generator.integers(-60, 30, 90).clip(-1)
    assignments = draw_assignments(build_labels(classes, groups=groups), digests, settings)
    for ids in (digests, np.where(groups < 0, -np.arange(1, 91), groups)):
        assert all(len(set(assignments[ids == value])) == 1 for value in ids)
    order = generator.permutation(90)
    shuffled = draw_assignments(build_labels(classes[order], groups=groups[order]), digests[order], settings)
    np.testing.assert_array_equal(shuffled, assignments[order])


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    list(zip(PROTOCOLS, [[15, 5], [5, 15], [4, 3, 13], [16, 4], [6, 7, 7]], strict=True)),
)
def test_splits_are_stratified_and_keep_previous_assignments(settings, expected_counts):
    classes = np.arange(120) % 3
    previous = draw_assignments(build_labels(classes[:60]), np.arange(1, 61), settings)
    for class_index in range(3):
        counts = np.bincount(previous[classes[:60] == class_index]).tolist()
        assert (sorted(counts) if settings.folds else counts) == expected_counts
    extended = draw_assignments(build_labels(classes), np.arange(1, 121), settings, previous)
    np.testing.assert_array_equal(extended[:60], previous)
    assert (draw_assignments(build_labels(classes[:60]), np.arange(1, 61), settings, seed=1) != previous).any()


def test_new_group_moves_test_rows_to_training_and_never_the_reverse():
    labels = build_labels([0, 0, 0, 1], groups=np.array([5, 5, -1, -1]))
    assignments = draw_assignments(labels, [1, 2, 3, 4], SplitSettings(), [TRAIN, TEST, TEST, TRAIN])
    assert assignments.tolist() == [TRAIN, TRAIN, TEST, TRAIN]


def test_given_test_rows_that_overlap_in_any_grouping_are_excluded_and_counted():
    labels = build_labels([0, 1, 0, 1, 1], sets=pa.array(["train", "val", "test", "test", "test"]))
    digests = np.uint64([1, 2, 1, 4, 5])
    assignments = draw_assignments(labels, digests, SplitSettings())
    split = get_split_indices(labels, [digests, np.array([1, 2, 3, 4, 2])], assignments, None)
    assert (split.train.tolist(), split.test.tolist(), split.n_overlapping) == ([0, 1], [3], 2)


def test_invalid_given_splits_are_refused():
    labels = build_labels([0, 1, 0, 1], sets=pa.array(["train", "val", "test", "test"]))
    digests = np.uint64([1, 2, 3, 4])
    assignments = draw_assignments(labels, digests, SplitSettings(train="train", test="test"))
    with pytest.raises(RequestError, match="no usable training image of class '1'"):
        get_split_indices(labels, [digests], assignments, None)
    with pytest.raises(RequestError, match="split is 'tset'"):
        draw_assignments(replace(labels, sets=pa.array(["train", "train", "test", "tset"])), digests, SplitSettings())


def test_vocabulary_sample_covers_every_class_of_a_sorted_collection():
    strata = compute_strata(build_labels(np.arange(1000) // 10).matrix)
    job = load_job("default", {"vocabulary.sample": 2000})
    sampled_rows, _ = plan_sample(job, np.arange(1000, dtype=np.uint64), strata, 0)
    assert set(strata[sampled_rows]) == set(range(100))
