"""Learn each channel's vocabulary from one bounded, seeded sample of training descriptors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from hopool.data.sources.reading import Row
from hopool.encoder.channel import count_steps, learn_channel, needs_learning, plan_sample, sample_descriptors
from hopool.encoder.encoder import Encoder
from hopool.encoder.features import ImageFeatures, build_grid
from hopool.errors import RequestError, RunError
from hopool.execution.context import ExecutionContext
from hopool.execution.tasks import load_once
from hopool.files import Location, map_in_threads
from hopool.job.fingerprints import compute_fingerprint, dump_for_fingerprint, get_channel_settings, get_pixel_settings
from hopool.job.recipe import EXTERNAL_DESCRIPTORS, Channel, DescriptorSettings
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.methods.numerics.learning import shuffle_rows
from hopool.stages.images import ImageBatch, map_features, map_images
from hopool.stages.regions import MAX_SAMPLED_REGIONS, sample_regions
from hopool.stages.training_set import TrainingSet

IMAGES_PER_CHUNK = 32


@dataclass(frozen=True)
class DescriptorSample:
    """A sample that is stored as one file for each task that drew part of it."""

    directory: Location
    n_chunks: int
    seed: int

    def locate_chunk(self, index: int) -> Location:
        return self.directory / f"{index}.npz"

    @cached_property
    def rows(self) -> Array:
        return load_once(self, self._load_rows)

    def _load_rows(self) -> Array:
        chunks = map_in_threads(lambda index: self.locate_chunk(index).read_arrays(), range(self.n_chunks))
        if None in chunks:
            raise RunError(f"a file of the descriptor sample in {self.directory} is missing or corrupt")
        rows = np.concatenate([chunk["rows"] for chunk in chunks if chunk and len(chunk["rows"])])
        chunks.clear()
        return shuffle_rows(rows, self.seed)


def learn_encoder(job: Job, training: TrainingSet) -> tuple[Encoder, Array]:
    """Return the encoder of a resolved job, and the digests of the images that its vocabularies were learnt from."""
    parameters: State = {}
    seen = [np.zeros(0, np.uint64)]
    for name, channel in job.all_channels.items():
        if needs_learning(channel):
            settings = get_pixel_settings(job), get_channel_settings(channel), job.seed
            state = training.load_or_fit_state("vocabulary", settings, partial(_learn_channel, job, channel, training))
            seen.append(state.pop("seen"))
            parameters |= {f"{name}.{key}": array for key, array in state.items()}
    return Encoder(job, parameters), np.unique(np.concatenate(seen))


def _learn_channel(job: Job, channel: Channel, training: TrainingSet) -> State:
    rows, count_per_image = plan_sample(channel, training.row_hashes, training.strata, job.seed)
    _check_enough_descriptors(job, channel, len(rows))
    sample, n_descriptors = _draw_sample(job, channel.descriptor, training, rows, count_per_image)
    n_descriptors = min(n_descriptors, channel.vocabulary.n_sampled)
    with training.context.track_stage("learn vocabulary", count_steps(channel, n_descriptors), "steps"):
        state = learn_channel(channel, job.seed, n_descriptors, partial(_map_spans, training.context, sample))
    return state | {"seen": training.get_digests(rows)}


def _check_enough_descriptors(job: Job, channel: Channel, n_images: int) -> None:
    if channel.vocabulary.kind != "none" and channel.descriptor.kind not in EXTERNAL_DESCRIPTORS:
        n_images *= MAX_SAMPLED_REGIONS if job.pools_regions else 1
        side, size = job.image.max_side or 4000, channel.vocabulary.size
        if n_images * len(build_grid((side, side), job.grid)) < size:
            raise RequestError(f"{n_images:,} images cannot give {size:,} descriptors: lower vocabulary.size")


def _draw_sample(
    job: Job, descriptor: DescriptorSettings, training: TrainingSet, rows: Array, count_per_image: int
) -> tuple[DescriptorSample, int]:
    """Return the sample and its number of descriptors. Channels that differ only after sampling share one."""
    raw_settings = dump_for_fingerprint(descriptor, exclude={"pca", "whiten", "coordinates", "centred"})
    key = get_pixel_settings(job), raw_settings, training.row_hashes[rows], count_per_image, job.seed
    chunks = [rows[span] for span in split_range(0, len(rows), IMAGES_PER_CHUNK // (8 if job.pools_regions else 1))]
    sample = DescriptorSample(training.cache / compute_fingerprint("descriptors", *key), len(chunks), job.seed)
    function = partial(_sample_image, descriptor, count_per_image)
    if job.pools_regions:
        function = partial(sample_regions, job, function, count_per_image)
    tasks = (
        partial(_sample_chunk, job, function, training.select_batch(chunk), sample.locate_chunk(index))
        for index, chunk in enumerate(chunks)
    )
    stage = training.context.run_stage("sample descriptors", tasks, list(map(len, chunks)), "images", reads_images=True)
    counts, errors = zip(*stage, strict=True)
    if not any(counts):
        reason = next((chunk_errors[0] for chunk_errors in errors if chunk_errors), "lower grid.radii")
        raise RequestError(f"no training image gave a descriptor: {reason}")
    return sample, sum(counts)


def _sample_image(descriptor: DescriptorSettings, count: int, features: ImageFeatures, row: Row) -> Array:
    return sample_descriptors(features, descriptor, count, [features.job.seed, row["digest"]])


def _sample_chunk(
    job: Job, function: Callable[..., Array], batch: ImageBatch, file: Location, isolate: bool = False
) -> tuple[int, list[str]]:
    """Return the number of descriptors in `file`, and the first error among the images."""

    def draw_descriptors() -> State:
        map_batch = map_images if job.pools_regions else partial(map_features, job)
        results = list(map_batch(function, batch, isolate))
        errors = [
            f"{name}: {result}"
            for name, result in zip(batch.ids, results, strict=True)
            if isinstance(result, Exception)
        ]
        arrays = [result for result in results if not isinstance(result, Exception) and len(result)]
        rows = np.concatenate(arrays) if arrays else np.zeros((0, 0), np.float32)
        return {"rows": rows, "reasons": np.array(errors[:1], str)}

    chunk = file.load_or_compute_arrays(draw_descriptors)
    return len(chunk["rows"]), chunk["reasons"].tolist()


def _map_spans(
    context: ExecutionContext, sample: DescriptorSample, function: Callable[[Array], State], spans: Sequence[slice]
) -> Iterator[State]:
    yield from context.executor.map_tasks("learn", [partial(_apply_to_span, function, sample, span) for span in spans])
    context.progress.done += 1


def _apply_to_span(function: Callable[[Array], State], sample: DescriptorSample, span: slice) -> State:
    return function(sample.rows[span])
