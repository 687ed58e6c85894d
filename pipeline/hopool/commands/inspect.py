"""`hopool inspect`: describe a source's files, labels and duplicates, and show what the descriptors will see."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hopool.data.labels.loading import Labels, NoLabelsError, find_labels, read_labels
from hopool.data.labels.tables import format_list
from hopool.data.sources.catalogue import IMAGE_SUFFIXES, Listing, list_source
from hopool.data.sources.decoding import preprocess_pixels
from hopool.data.sources.inputs import get_first_image
from hopool.data.sources.rasters import open_levels, read_overview
from hopool.data.sources.reading import Row
from hopool.data.splits import compute_strata
from hopool.encoder.adaptation import scale_grid
from hopool.encoder.features import build_grid
from hopool.errors import RequestError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.runner import Command
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes
from hopool.job.settings import Job, format_size
from hopool.methods.classifiers.targets import POSITIVE
from hopool.methods.numerics.arrays import Array, sample_stratified, split_range
from hopool.reports.pages import render_page
from hopool.reports.pictures import draw_thumbnail
from hopool.stages.images import ImageBatch, map_images
from hopool.stages.scan import Source
from hopool.stages.views import Views

SAMPLE_IMAGES = 500
SHEET_IMAGES = 60
IMAGES_PER_TASK = 20
MAX_COMPARED_FILES = 200_000  # read to find duplicates
MAX_LISTED_FAILURES = 10
BAND_NAMES = {1: "grey", 2: "grey with alpha", 3: "colour", 4: "colour with alpha"}


class ImageDetails(NamedTuple):
    width: int
    height: int
    depth: str
    n_patches: int
    resized_size: str
    picture: str | None

    @property
    def size(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(frozen=True)
class InspectCommand(Command[Listing, list[str]]):
    name = "inspect"
    job: Job
    source: Location
    sheet: Location | None

    def validate(self) -> Listing:
        if self.job.reads_arrays:
            raise RequestError("stored descriptors have no pixels to inspect")
        with raise_as_request_error():
            return list_source(self.source, data=self.job.data)

    def is_small(self, inputs: Listing) -> bool:
        return inputs.is_quick_to_scan

    def execute(self, inputs: Listing, context: ExecutionContext) -> list[str]:
        source = Source(inputs, self.job.data, None, context)
        sizes = source.sizes
        names = source.images["id"][:: len(source.images) // 100_000 + 1].to_pylist()
        suffixes = Counter(name.rpartition(".")[2].lower() for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        formats = format_list(suffix for suffix, _ in suffixes.most_common()) or "no suffixes"
        total_size = format_size(sizes.sum()) if inputs.has_versions else "size unknown"
        lines = [f"{len(sizes):,} {self.job.data.label_level}s, {total_size}: {formats}"]
        strata, class_names = np.full(len(sizes), -1), {}
        try:
            labels = read_labels(source.root, source.images, self.job.data, find_labels(source.root, self.job.data))
        except RequestError as error:
            if self.job.data.labels:
                raise
            lines.append(f"{'no labels' if isinstance(error, NoLabelsError) else 'a run would stop'}: {error}")
        else:
            strata[labels.images] = compute_strata(labels.matrix)
            class_names = {} if labels.is_regression else dict(enumerate(labels.classes))
            lines += _describe_labels(labels)
        if inputs.has_versions or len(sizes) <= SAMPLE_IMAGES:  # Without sizes, every file would be downloaded.
            lines.append(_describe_duplicates(source, sizes, strata))
        sample = sample_stratified(
            strata, combine_hashes(np.arange(len(sizes), dtype=np.uint64), self.job.seed), SAMPLE_IMAGES
        )
        results = list(
            zip(source.ids.take(sample).to_pylist(), strata[sample], self._examine_sample(source, sample), strict=True)
        )
        failures = sorted((name, result) for name, _, result in results if isinstance(result, str))
        lines += _describe_pixels(
            [result for *_, result in results if not isinstance(result, str)], len(sample), len(sizes)
        )
        if self.sheet:
            cards = [
                {
                    "label": class_names.get(stratum, ""),
                    "id": name,
                    "detail": f"{result.size} to {result.resized_size}",
                    "picture": result.picture,
                }
                for name, stratum, result in results
                if not isinstance(result, str) and result.picture
            ]
            cards.sort(key=lambda card: (card["label"], card["id"]))
            self.sheet.write_bytes(
                render_page("sheet.html", name=self.source.name, lines=lines, cards=cards, problems=failures)
            )
        return lines + [f"failed: {name}: {reason}" for name, reason in failures[:MAX_LISTED_FAILURES]]

    def _examine_sample(self, source: Source, images: Array) -> list[ImageDetails | str]:
        tasks = (
            partial(
                _examine_batch,
                self.job,
                span.start < SHEET_IMAGES,
                source.select_batch(Views.from_images(images[span])),
            )
            for span in split_range(0, len(images), IMAGES_PER_TASK)
        )
        with source.context.track_stage("look at images"):
            return list(chain.from_iterable(source.context.executor.map_tasks("look", tasks, reads_images=True)))


def _describe_labels(labels: Labels) -> list[str]:
    if labels.is_regression:
        return [*labels.summary, *labels.notes]
    counts = (labels.matrix == POSITIVE).getnnz(axis=0)
    classes = format_list((f"{name} ({count:,})" for name, count in zip(labels.classes, counts, strict=True)), 30)
    return [*labels.summary, *labels.notes, f"{'concepts' if labels.multi_label else 'classes'}: {classes}"]


def _describe_duplicates(source: Source, sizes: Array, strata: Array) -> str:
    """Only files of equal size can be identical, so only those are read."""
    _, size_indices, size_counts = np.unique(sizes, return_inverse=True, return_counts=True)
    candidates, scope = np.flatnonzero(size_counts[size_indices] > 1), ""
    if (source.digests[candidates] == 0).sum() > MAX_COMPARED_FILES:
        candidates = candidates[np.lexsort((sizes[candidates], strata[candidates] < 0))][:MAX_COMPARED_FILES]
        scope = f" among {MAX_COMPARED_FILES:,} files compared"
    _, first_indices, content_indices = np.unique(
        source.ensure_digests(candidates), return_index=True, return_inverse=True
    )
    originals = candidates[first_indices[content_indices]]
    copies, originals = candidates[candidates != originals], originals[candidates != originals]
    if not len(copies):
        return f"0 duplicates{scope}"
    pairs = (f"{source.ids[int(a)]} = {source.ids[int(b)]}" for a, b in zip(originals, copies, strict=True))
    n_conflicts = ((strata[copies] != strata[originals]) & (strata[copies] >= 0) & (strata[originals] >= 0)).sum()
    return f"{len(copies):,} duplicates{scope}, {n_conflicts:,} in another class: {format_list(pairs, 3)}"


def _describe_pixels(images: list[ImageDetails], n_sampled: int, n_images: int) -> list[str]:
    lines = [f"of {'all' if n_sampled == n_images else 'a sample of'} {n_sampled:,}, {n_sampled - len(images):,} fail"]
    if images:
        by_area = sorted(images, key=lambda image: image.width * image.height)
        patches = [image.n_patches for image in images]
        depths = Counter(image.depth for image in images).most_common()
        lines += [
            f"sizes: {by_area[0].size} to {by_area[-1].size}, median {by_area[len(by_area) // 2].size}",
            f"depths: {format_list(f'{depth} ({count:,})' for depth, count in depths)}",
            f"descriptors per image: {min(patches):,} to {max(patches):,}, median {np.median(patches):,.0f}",
        ]
    return lines


def _examine_batch(job: Job, with_picture: bool, batch: ImageBatch, isolate: bool = False) -> list[Any]:
    results = map_images(partial(_examine_image, job, with_picture), batch, isolate)
    return [str(result) if isinstance(result, Exception) else result for result in results]


def _examine_image(job: Job, with_picture: bool, content: Any, row: Row) -> ImageDetails:
    with open_levels(get_first_image(content), job.image) as levels:
        raw, _ = read_overview(levels, job.image, None)
    pixels = preprocess_pixels(raw, job.image, job.uses_colour or job.adapt.colour)
    if isinstance(raw, dict):
        raw, bands = np.dstack(list(raw.values())), f"channels {' '.join(raw)}"
    else:
        bands = BAND_NAMES.get(raw[0, 0].size, f"{raw[0, 0].size} bands")
    depth = f"{8 * raw.itemsize}-bit {'float ' if raw.dtype.kind == 'f' else ''}{bands}"
    if raw.dtype.kind == "u" and raw.itemsize > 1 and raw.any():
        depth += f" using {int(raw.max()).bit_length()} bits"
    n_patches = len(build_grid(pixels.shape, scale_grid(job, max(pixels.shape[:2]))))
    picture = draw_thumbnail(pixels) if with_picture else None
    return ImageDetails(
        levels[0].width, levels[0].height, depth, n_patches, f"{pixels.shape[1]} x {pixels.shape[0]}", picture
    )
