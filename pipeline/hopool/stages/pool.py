"""Select the unlabelled images that self-training learns from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.layouts import SPLIT_ALIASES
from hopool.methods.numerics.arrays import Array
from hopool.stages.context import LabelledRun
from hopool.stages.near_duplicates import NearDuplicates
from hopool.stages.prepare import PreparedEncoder
from hopool.stages.sampling import sample_images
from hopool.stages.train import count_exact_rows


@dataclass(frozen=True)
class Pool:
    images: Array  # indices into the catalogue
    is_independent: Array  # of the test set. Only a model that is not tested may learn from the other images.


def select_pool(run: LabelledRun, prepared: PreparedEncoder, test: Array, n_rows: int, refit: bool) -> Pool:
    """Return a bounded sample of the unlabelled images, for a split with the rows `test` and `n_rows` stored rows."""
    job, labels, unlabelled = prepared.job, run.labels, run.labels.unlabelled
    empty = Pool(np.zeros(0, int), np.zeros(0, bool))
    if unlabelled is None or labels.boxes is not None or not job.train.max_unlabelled:
        return empty
    if labels.is_regression:
        run.context.add_note("self-training is not used: it has no meaning for regression")
        return empty
    count = min(job.train.max_unlabelled, count_exact_rows(job) - n_rows)
    if count <= 0 or job.classifier.solver == "iterative" or job.classifier.kind == "svm":
        run.context.add_note("self-training is not used: it needs the exact solver of kda or ridge, with rows to spare")
        return empty
    is_candidate = np.ones(len(unlabelled.images), bool)
    if unlabelled.sets is not None:
        names = {"test", "val", *(SPLIT_ALIASES.get(name.lower(), name.lower()) for name in job.split.test)}
        aliases = [*names, *(alias for alias, name in SPLIT_ALIASES.items() if name in names)]
        is_candidate &= ~np.array(pc.is_in(pc.utf8_lower(unlabelled.sets), pa.array(aliases)))
    is_related = np.zeros(len(unlabelled.images), bool)
    if unlabelled.group_hashes is not None and labels.group_hashes is not None and labels.group_hashes[test].any():
        # An image whose group is unknown may belong to a test image's.
        is_related = np.isin(unlabelled.group_hashes, np.append(labels.group_hashes[test], np.uint64(0)))
        if n_unknown := np.count_nonzero(is_candidate & (unlabelled.group_hashes == 0)):
            run.context.add_note(
                f"the tested model does not learn from {n_unknown:,} unlabelled images whose group is unknown"
            )
    candidates = unlabelled.images[is_candidate & (refit | ~is_related)]
    images = sample_images(run.source, prepared.store, candidates, count, job.seed)
    run.source.ensure_digests(images)
    is_independent = ~np.isin(images, unlabelled.images[is_related])
    if len(test) and is_independent.any():
        both = np.concatenate([labels.images[test], images])
        clusters = NearDuplicates(run.source, run.job, both, np.zeros(len(both), int)).cluster_ids
        is_independent &= ~np.isin(clusters[len(test) :], clusters[: len(test)])
    return Pool(images[is_independent | refit], is_independent[is_independent | refit])
