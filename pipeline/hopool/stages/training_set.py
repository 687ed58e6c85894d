"""The images that an encoder is fitted on, from a source or from memory, and the cache of what is fitted."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hopool.data.splits import compute_strata
from hopool.execution.context import ExecutionContext
from hopool.execution.tasks import clear_process_cache
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import StorageSettings
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array, State
from hopool.models.inputs import ImageLike, fetch_image, name_image
from hopool.stages.images import Image, ImageBatch
from hopool.stages.views import Views


class ImageSource(Protocol):
    digests: Array  # of each image's content; 0 where it has not been read

    def hash_rows(self, views: Views) -> Array: ...

    def select_batch(self, views: Views) -> ImageBatch: ...


@dataclass(frozen=True)
class TrainingSet:
    """Samples are seeded by content, so the order of rows and the number of workers change nothing that is fitted."""

    source: ImageSource
    views: Views
    targets: Targets | None  # None if the images have no labels
    cache: Location
    context: ExecutionContext
    key: str = ""  # identifies the split in cache keys
    test_digests: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    relearn: bool = False  # If true, states cached by an earlier command are ignored.
    _fitted_files: set[Location] = field(default_factory=set)

    @cached_property
    def strata(self) -> Array:
        return np.zeros(len(self.views), int) if self.targets is None else compute_strata(self.targets.values)

    @cached_property
    def row_hashes(self) -> Array:
        return self.source.hash_rows(self.views)

    def select_batch(self, rows: Array) -> ImageBatch:
        return self.source.select_batch(self.views[rows])

    def get_digests(self, rows: Array) -> Array:
        return self.source.digests[self.views.images[rows]]

    def load_or_fit_state(
        self, kind: str, settings: Any, fit_state: Callable[[], State], is_valid: Callable[[State], bool] = bool
    ) -> State:
        """Return the cached state of this `kind` and `settings`, or else cache and return `fit_state()`.

        A state's `seen` holds the digests of the images that it was fitted on. It stays valid as images are added and
        removed, until one of those is a test image or most of them have left the source.
        """
        file = self.cache / f"{compute_fingerprint(kind, settings, self.key)}.npz"
        state = None if self.relearn and file not in self._fitted_files else file.read_arrays()
        if state and np.isin(state["seen"], self.test_digests).any():
            self.context.add_note(f"the {kind} is learnt again: an image that it was learnt from is now a test image")
        elif state and np.isin(state["seen"], self.source.digests).mean() < 0.5:
            self.context.add_note(f"the {kind} is learnt again: most images that it was learnt from have been removed")
        elif state and is_valid(state):
            return state
        state = fit_state()
        file.write_arrays(state)
        self._fitted_files.add(file)
        return state


@dataclass
class MemorySource:
    """Images that the caller passed directly. It is both an `ImageSource` and an `ImageBatch`."""

    images: Sequence[ImageLike]
    digests: Array
    storage: StorageSettings = field(default_factory=StorageSettings)

    @property
    def ids(self) -> list[str]:
        return list(map(name_image, self.images))

    def hash_rows(self, views: Views) -> Array:
        return self.digests[views.images]

    def select_batch(self, views: Views) -> "MemorySource":
        return MemorySource([self.images[index] for index in views.images], self.digests[views.images], self.storage)

    def iter_images(self) -> Iterator[Image]:
        for image, digest in zip(self.images, self.digests.tolist(), strict=True):
            yield fetch_image(image, self.storage), {"digest": digest}


@contextmanager
def open_memory_training_set(
    images: Sequence[ImageLike], targets: Targets | None = None, storage: StorageSettings | None = None
) -> Iterator[TrainingSet]:
    """Yield a training set that is fitted in this process, with a cache in memory.

    Each image's index stands in for its digest, so that a file and its decoded array give the same vocabulary.
    """
    indices = np.arange(len(images))
    source = MemorySource(images, indices.astype(np.uint64), storage or StorageSettings())
    cache = Location.parse(f"memory://hopool-{secrets.token_hex(8)}")
    try:
        yield TrainingSet(source, Views.from_images(indices), targets, cache, ExecutionContext())
    finally:
        cache.remove_tree()
        clear_process_cache()
