"""Encode samples that consist of several regions. The sections of a large sample are shared among workers."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from hopool.data.sources.reading import Row
from hopool.data.sources.regions import Region, iter_regions
from hopool.data.sources.samples import Sample
from hopool.encoder.encoder import Encoder
from hopool.encoder.features import ImageFeatures, extract_features, get_batch_size
from hopool.encoder.network.requests import Request, list_signature_requests
from hopool.encoder.regions import RegionPool
from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array, State
from hopool.models.model import Model, load_cached_model
from hopool.stages.images import Image, get_row_box, map_images
from hopool.stages.scan import FileBatch

MAX_SAMPLED_REGIONS = 64  # of one sample, for a vocabulary
DESCRIPTORS_PER_REGION = 50


def iter_region_features(
    job: Job, content: Any, row: Row, requests: list[Request] | None = None, limit: int | None = None
) -> Iterator[tuple[Region, ImageFeatures]]:
    """Yield the features of a row's regions, or of about `limit` random ones."""
    regions = iter_regions(content, job, get_row_box(row), limit, [job.seed, row["digest"]])
    for batch in batched(regions, get_batch_size(job)):
        images = [region.pixels[:, ::-1] if row.get("flip") else region.pixels for region in batch]
        features = extract_features(job, images, requests)
        for region in batch:
            yield region, features.pop(0)


def sample_regions(
    job: Job, sample_image: Callable[[ImageFeatures, Row], Array], count: int, content: Any, row: Row
) -> Array:
    """Return about `count` rows, taken evenly from the results of `sample_image` for some of a sample's regions."""
    limit = min(-(-count // DESCRIPTORS_PER_REGION), MAX_SAMPLED_REGIONS)
    samples: list[Array] = []
    for index, (_, features) in enumerate(iter_region_features(job, content, row, limit=limit)):
        samples.append(sample_image(features, row | {"digest": row["digest"] ^ index}))
        samples = [rows[: -(-count // len(samples))].copy() for rows in samples]
    return np.concatenate(samples or [np.zeros((0, 0), np.float32)])


class Section(NamedTuple):
    """An `ImageBatch` of one section of a sample."""

    content: Any
    row: Row  # without the column `files`
    number: int

    @property
    def ids(self) -> list[str]:
        return [self.row["id"]]

    def iter_images(self) -> Iterator[Image]:
        yield self.content, self.row


def list_sections(job: Job, root: Location, row: Row) -> list[Section]:
    sections = Sample.from_row(root, row).split_sections(bool(job.image.tile_size))
    row = {name: value for name, value in row.items() if name != "files"}
    return [Section(content, row, number) for number, content in enumerate(sections)]


def iter_sections(job: Job, batches: Iterable[FileBatch], min_count: int = 1) -> Iterator[Section]:
    """Yield the sections of the samples that have at least `min_count`."""
    for batch in batches:
        for row in batch.table.to_pylist():
            if len(sections := list_sections(job, batch.root, row)) >= min_count:
                yield from sections


@dataclass(frozen=True)
class SampleEncoder:
    """Pools regions for several encoders. A section that was encoded in advance is read from `cache`."""

    job: Job
    load_encoders: Callable[[], Sequence[Encoder]]
    fingerprint: str  # of the first encoder or model
    root: Location
    caches: Sequence[Location]  # a directory for each encoder, or none if the workers share no storage

    def encode_sample(self, content: Any, row: Row) -> list[tuple[Array, float]]:
        """Return each encoder's signature, and the CPU time."""
        start_time, sections = time.thread_time(), list_sections(self.job, self.root, row)
        if len(sections) == 1:
            sections = [sections[0]._replace(content=content)]  # It may have been read already.
        pools = [RegionPool(encoder.job) for encoder in self.load_encoders()]
        for section in sections:
            for pool, state in zip(pools, self._read_states(section) or self._encode_section(section), strict=True):
                pool.add_signature(state["values"])
        return [(pool.compute_signature(), (time.thread_time() - start_time) / len(pools)) for pool in pools]

    def cache_section(self, section: Section, model: Location | None = None, isolate: bool = False) -> State | None:
        """Encode `section` in advance. With the first encoder's `model`, return its tiles' scores.

        An unreadable section gives None, and `encode_sample` reports it.
        """
        states = self._read_states(section)
        if not states or (model and "scores" not in states[0]):
            (states,) = map_images(partial(self._encode_content, section.number, model), section, isolate)
            if isinstance(states, Exception):
                return None
            for file, state in zip(self._locate_files(section), states, strict=False):
                file.write_arrays(state)
        return {name: array for name, array in states[0].items() if name != "values"}

    def _locate_files(self, section: Section) -> list[Location]:
        row = section.row
        name = "-".join(map(str, [row["digest"], *(get_row_box(row) or ()), row["flip"], section.number]))
        return [cache / f"{name}.npz" for cache in self.caches]

    def _read_states(self, section: Section) -> list[State] | None:
        states = [state for file in self._locate_files(section) if (state := file.read_arrays())]
        return states if len(states) == len(self.caches) else None

    def _encode_content(self, number: int, model: Location | None, content: Any, row: Row) -> list[State]:
        return self._encode_section(Section(content, row, number), model)

    def _encode_section(self, section: Section, model: Location | None = None) -> list[State]:
        encoders = self.load_encoders()
        pools = [RegionPool(encoder.job) for encoder in encoders]
        requests = [request for encoder in encoders for request in list_signature_requests(encoder.job)]
        scorer = TileScorer(load_cached_model(model, self.fingerprint)) if model else None
        for region, features in iter_region_features(self.job, section.content, section.row, requests):
            signatures = [encoder.compute_signature(features) for encoder in encoders]
            for pool, signature in zip(pools, signatures, strict=True):
                pool.add_signature(signature)
            if scorer:
                scorer.add_tile(region, signatures[0])
        return [{"values": pool.values} | (scorer.collect_scores() if scorer else {}) for pool in pools]


class TileScorer:
    """Gives each tile the scores that it would get as an image of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._images: list[int] = []
        self._boxes: list[Any] = []
        self._signatures: list[Array] = []
        self._scores = [np.zeros((0, len(model.classes)))]

    def add_tile(self, region: Region, signature: Array) -> None:
        if signature.any():
            self._images.append(region.image)
            self._boxes.append(region.box)
            self._signatures.append(signature)
        if len(self._signatures) == self.model.compactor.batch_rows:
            self._flush_signatures()

    def collect_scores(self) -> State:
        """Return each tile's image index, box and scores."""
        self._flush_signatures()
        boxes = np.array(self._boxes, np.int32).reshape(-1, 4)
        return {"images": np.array(self._images, int), "boxes": boxes, "scores": np.concatenate(self._scores)}

    def _flush_signatures(self) -> None:
        if self._signatures:
            signatures = self.model.compactor.compact_signatures(np.stack(self._signatures))
            self._scores.append(self.model.require_predictor().score_signatures(signatures))
            self._signatures.clear()
