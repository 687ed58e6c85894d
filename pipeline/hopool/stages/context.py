"""What the stages of one run share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from hopool.data.labels.loading import Labels
from hopool.data.splits import SplitIndices, get_given_assignments
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array
from hopool.stages.near_duplicates import NearDuplicates
from hopool.stages.scan import Source
from hopool.stages.suggestions import find_origins, read_suggestions
from hopool.stages.training_set import TrainingSet
from hopool.stages.views import Views
from hopool.store.exports import join_class_names


@dataclass(frozen=True)
class RunContext:
    """Enough to fit an encoder and fill a store. It needs no labels."""

    job: Job
    directory: Location
    source: Source
    relearn: bool

    @property
    def context(self) -> ExecutionContext:
        return self.source.context

    @property
    def cache(self) -> Location:
        return self.directory / "cache"

    def select_all_images(self) -> TrainingSet:
        """Return what an index learns from. The digests of all images must be known."""
        views = Views.from_images(np.arange(len(self.source.ids)))
        return TrainingSet(self.source, views, None, self.cache, self.context, "index", relearn=self.relearn)


@dataclass(frozen=True)
class LabelledRun(RunContext):
    """A run with a row for each labelled image or box."""

    labels: Labels
    groups: Array  # each row's split group, whose rows are never on both sides of a split
    near_duplicates: NearDuplicates
    is_indexed: bool  # If true, the encoder is the index's, which was fitted without labels.

    @property
    def views(self) -> Views:
        return Views.from_images(self.labels.images, self.labels.boxes)

    @property
    def targets(self) -> Targets:
        return Targets(self.labels.task, self.labels.matrix, self.groups)

    @cached_property
    def origins(self) -> Array:
        """For each row, whether `hopool suggest` chose its image, drew it at random, or never offered it."""
        images = self.labels.images
        return find_origins(read_suggestions(self.directory), self.source.ids.take(images), self.source.digests[images])

    @property
    def is_split_given(self) -> bool:
        return get_given_assignments(self.labels, self.job.split) is not None

    @property
    def has_default_split(self) -> bool:
        split = self.job.split
        return not (self.is_split_given or split.folds or split.train_per_class or split.test_per_class)

    def build_label_column(self, rows: Array) -> pa.Array:
        """Return each row's class names, joined by semicolons, or its number."""
        targets = self.targets.take_rows(rows).dense
        return (
            pa.array(targets[:, 0]) if self.labels.is_regression else join_class_names(targets > 0, self.labels.classes)
        )

    def select_training_set(self, key: str, split: SplitIndices) -> TrainingSet:
        if self.is_indexed:
            return self.select_all_images()
        test_digests = self.source.digests[self.labels.images[split.test]]
        views, targets = self.views[split.train], self.targets.take_rows(split.train)
        return TrainingSet(self.source, views, targets, self.cache, self.context, key, test_digests, self.relearn)
