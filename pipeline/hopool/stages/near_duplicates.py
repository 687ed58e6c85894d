"""Cluster the near-duplicates of a source, and join the clusters with the labels' groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hopool.data.labels.loading import Labels
from hopool.data.splits import compute_strata, find_split_groups
from hopool.job.settings import Job
from hopool.methods.analysis.clusters import Clusters, find_clusters, find_oversized
from hopool.methods.analysis.links import find_links
from hopool.methods.numerics.arrays import Array
from hopool.models.inputs import ImageLike
from hopool.stages.links import load_or_find_links
from hopool.stages.scan import Source
from hopool.stages.sketches import SketchFile, compute_sketch_key, get_sketch_dtype, iter_sketches, sketch_batch
from hopool.stages.training_set import MemorySource


@dataclass(frozen=True)
class NearDuplicates:
    """The near-duplicates among some rows of a source. Every property is computed on first use.

    Sketches, links and clusters are indexed by distinct content in the order of `digests`, so they do not depend on
    the order or the names of the files.
    """

    source: Source
    job: Job
    images: Array  # each row's index in the catalogue; its digest must be known
    classes: Array  # each row's class index; unlabelled rows share any other value

    @cached_property
    def _contents(self) -> tuple[Array, Array, Array]:
        return np.unique(self.source.digests[self.images], return_index=True, return_inverse=True)

    @property
    def digests(self) -> Array:
        return self._contents[0]

    @property
    def content_indices(self) -> Array:
        """Each row's index in `digests`."""
        return self._contents[2]

    @cached_property
    def sketches(self) -> SketchFile:
        sketches = SketchFile(get_sketch_dtype(self.job), len(self.digests))
        for indices, batch in iter_sketches(self.source, self.job, self.images[self._contents[1]]):
            sketches[indices] = batch
        return sketches

    @cached_property
    def clusters(self) -> Clusters:
        identity = compute_sketch_key(self.job), self.digests
        identical_only = not self.job.split.group_near_duplicates
        links = load_or_find_links(self.source, identity, lambda: self.sketches, identical_only=identical_only)
        return find_clusters(links, np.unique(self.classes[self._contents[1]], return_inverse=True)[1])

    @cached_property
    def cluster_ids(self) -> Array:
        """For each row, the lowest digest in its cluster. That of an image without links is its own digest."""
        first_members = np.unique(self.clusters.labels, return_index=True)[1]
        return self.digests[first_members[self.clusters.labels]][self.content_indices]

    def count_unreadable(self) -> int:
        """Return the number of rows whose image cannot be decoded."""
        return int(np.count_nonzero(self.sketches.read_field("value_hash")[self.content_indices] == 0))

    def add_notes(self) -> None:
        """Report how many images are linked, and whether a chain was cut."""
        context, sizes = self.source.context, np.bincount(self.clusters.labels)
        if len(sizes := sizes[sizes > 1]):
            kind = "near-duplicates" if self.job.split.group_near_duplicates else "copies with identical pixels"
            context.add_note(
                f"{sizes.sum():,} images are linked as {kind}, in {len(sizes):,} clusters of up to {sizes.max():,}"
            )
        if count := np.count_nonzero(self.clusters.cut_scores):
            context.add_note(
                f"{count:,} images resemble each other in a chain that covers most of a class, so only the closest are "
                "linked. If they show one object or one video, a score does not measure accuracy on another"
            )


def group_labelled_rows(source: Source, job: Job, labels: Labels) -> tuple[Array, NearDuplicates]:
    """Return each row's split group and the near-duplicates that it includes, and add notes on them."""
    strata = compute_strata(labels.matrix)
    near_duplicates = NearDuplicates(source, job, labels.images, strata)
    near_duplicates.add_notes()
    groups = find_split_groups(labels, source.join_clusters(labels.images, near_duplicates.cluster_ids))
    if labels.groups is not None and job.split.group_near_duplicates:
        # A few links can chain large groups until they cover a class. Those groups stay separate, and a split then
        # excludes the linked test images instead.
        is_oversized = find_oversized(np.unique(groups, return_inverse=True)[1], strata)
        groups = np.where(is_oversized, find_split_groups(labels, source.digests[labels.images]), groups)
    return groups, near_duplicates


def cluster_images(images: Sequence[ImageLike], job: Job, classes: Array) -> Array:
    """Return the cluster of each image that a caller passed directly. Nothing is cached, and no worker is used."""
    sketches = sketch_batch(job, MemorySource(images, np.arange(len(images)), job.storage))
    return find_clusters(find_links(sketches, identical_only=not job.split.group_near_duplicates), classes).labels
