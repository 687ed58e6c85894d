"""Seeded samples of seven public image sets, and the accuracy of a kernel on them. docs/results.md lists the sets."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hopool
from hopool.data.splits import TEST, TRAIN, UNASSIGNED, assign_rows, compute_strata, find_split_groups
from hopool.execution.context import ExecutionContext
from hopool.methods.classifiers.selection import fit_head
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import rank_within_strata
from hopool.stages.request import list_labelled_source
from hopool.stages.scan import Source

FEW_SHOT_IMAGES = 5  # per class


class SetSpecification(NamedTuple):
    class_count: int
    images_per_class: int  # in each of the training and test samples
    split_settings: dict


SETS = {
    "scenes": SetSpecification(15, 20, {"split.train_per_class": 100}),
    "objects": SetSpecification(30, 10, {"split.train_per_class": 30}),
    "flowers": SetSpecification(30, 10, {}),
    "histology": SetSpecification(8, 40, {}),
    "textures": SetSpecification(10, 24, {}),
    # These two are held out: no setting of a preset may be chosen on them.
    "aerial": SetSpecification(7, 20, {}),
    "cells": SetSpecification(2, 150, {"data.path_pattern": r"/(?P<group>C\d+)"}),
}


@dataclass(frozen=True)
class Sample:
    files: list[Path]
    labels: np.ndarray  # class indices

    def get_targets(self):
        return Targets.from_dense("multi_class", np.where(self.labels[:, None] == np.unique(self.labels), 1, -1))


def draw_samples(directory):
    """Return samples of the training and test images of hopool's split of the set that `directory` is named after."""
    class_count, images_per_class, settings = SETS[directory.name]
    job = hopool.load_job("default", settings)
    inputs = list_labelled_source(job, job.storage.locate_source(directory))
    source = Source(inputs.listing, job.data, None, ExecutionContext())
    labelled = inputs.get_labels(source, job)
    groups = find_split_groups(labelled, source.ensure_digests(labelled.images))
    assignments = assign_rows(labelled, groups, np.full(len(groups), UNASSIGNED, np.int8), job.split, (job.seed, 0))
    files = np.array([directory / image_id for image_id in source.ids.take(labelled.images).to_pylist()])
    labels, rng = compute_strata(labelled.matrix), np.random.default_rng(0)
    classes = rng.permutation(np.unique(labels[assignments == TEST]))[:class_count]
    samples = []
    for rows in (np.flatnonzero(assignments == TRAIN), np.flatnonzero(assignments == TEST)):
        ranks = rank_within_strata(labels[rows], rng.random(len(rows)))
        selected = rows[np.isin(labels[rows], classes) & (ranks < images_per_class)]
        samples.append(Sample(list(files[selected]), labels[selected]))
    return samples


def draw_rows(labels, count_per_class, seed):
    """Return a mask of `count_per_class` random rows of each class."""
    return rank_within_strata(labels, np.random.default_rng(seed).random(len(labels))) < count_per_class


def compute_accuracy(scores, targets):
    """Return the mean class accuracy in percent."""
    is_positive, is_predicted = targets.dense > 0, scores.argmax(axis=1)[:, None] == np.arange(targets.n_classes)
    return 100 * np.mean((is_positive & is_predicted).sum(axis=0) / is_positive.sum(axis=0))


def score_kernel(job, sums, targets, train, test):
    """Train the job's classifier on the rows `train` of `sums` (parts, rows, rows), and return the scores of `test`."""
    head, _ = fit_head(job.classifier, sums[:, train][..., train], targets.take_rows(train), job.late_weights, job.seed)
    return np.tensordot(head.weights * head.scales, sums[:, test][..., train], axes=1) @ head.dual + head.bias
