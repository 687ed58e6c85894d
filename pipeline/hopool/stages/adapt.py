"""Examine a sample of the training images, to resolve the settings that the job leaves open."""

from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hopool.data.sources.inputs import load_image
from hopool.data.sources.reading import Row
from hopool.encoder import adaptation
from hopool.encoder.adaptation import ImageStatistics
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes
from hopool.job.loading import load_job, override_job
from hopool.job.settings import ClassifierSettings, Job
from hopool.methods.classifiers.selection import cross_validate
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.stages.images import ImageBatch, get_row_box, load_row_pixels, map_images
from hopool.stages.learn import learn_encoder
from hopool.stages.tile_trial import choose_tile_size
from hopool.stages.training_set import TrainingSet, open_memory_training_set

IMAGES_PER_TASK = 64
PROBE_IMAGES = 5  # The most common descriptor length among these is the job's.


def resolve_adaptive_settings(job: Job, training: TrainingSet) -> Job:
    """Return the job with nothing left open. Without labels, the layout is the first candidate."""
    if adaptation.is_adaptive(job):
        settings = job.image, job.adapt.layout, job.adapt.mirror and not job.uses_external, job.seed
        summary = training.load_or_fit_state("adaptation", settings, partial(_examine_images, job, training))
        if job.adapt.tiles and job.adapt.layout and (tile_size := choose_tile_size(job, summary, training)):
            job = override_job(job, {"image.tile_size": tile_size})
        if note := adaptation.describe_shrinking(job, summary):
            training.context.add_note(note)
        job = adaptation.apply_summary(job, summary)
        if names := job.image.channels:
            use = "with their co-occurrence" if job.reads_channels else "mixed to grey or RGB"
            training.context.add_note(f"{len(names)} channels are used, {use}: {', '.join(names)}")
    if job.uses_external:
        task = partial(
            _probe_descriptors, job, training.select_batch(np.arange(min(PROBE_IMAGES, len(training.views))))
        )
        (job,) = training.context.run_stage("try descriptors", [task], [0], "", reads_images=True)
    return job


def _examine_images(job: Job, training: TrainingSet) -> State:
    executor = training.context.executor
    needs_proxy = job.adapt.layout and training.targets is not None and not job.image.tile_size
    sort_keys = combine_hashes(training.row_hashes, job.seed, 2)
    sampled = adaptation.sample_adaptation_rows(training.strata, sort_keys, job.seed, needs_proxy)
    spans = split_range(0, len(sampled), 1 if job.image.tile_size else IMAGES_PER_TASK)
    batches = (training.select_batch(sampled[span]) for span in spans)
    executor.start_workers()
    with training.context.track_stage("look at images"):
        tasks = (partial(_compute_batch_statistics, job, batch) for batch in batches)
        results = list(chain.from_iterable(executor.map_tasks("look", tasks, reads_images=True)))
        rows = sampled[[result is not None for result in results]]
        statistics = [result for result in results if result is not None]
        proxy_scores = _score_candidates(job, training, rows, statistics) if needs_proxy and statistics else []
    return adaptation.summarize_sample(statistics, proxy_scores) | {"seen": training.get_digests(sampled)}


def _compute_statistics(job: Job, content: Any, row: Row) -> ImageStatistics:
    image = load_image(content, job.image, colour=True, box=get_row_box(row))
    channels = dict(zip(image.channels.names, image.channels.value_statistics, strict=True)) if image.channels else {}
    pixels = image.pixels[:, ::-1] if row.get("flip") else image.pixels
    return adaptation.compute_image_statistics(pixels, image.value_statistics, image.shrink_factor, channels)


def _compute_batch_statistics(job: Job, batch: ImageBatch, isolate: bool = False) -> list[ImageStatistics | None]:
    results = map_images(partial(_compute_statistics, job), batch, isolate)
    return [None if isinstance(result, Exception) else result for result in results]


def _score_candidates(job: Job, training: TrainingSet, rows: Array, statistics: list[ImageStatistics]) -> list[float]:
    assert training.targets is not None
    file = training.cache / "descriptors-proxy.npz"  # The thumbnails are too large to be a task's argument.
    file.write_arrays({str(index): image.thumbnail for index, image in enumerate(statistics)})
    targets = training.targets.take_rows(rows)
    candidates = adaptation.list_proxy_candidates(job, training.strata, rows)
    tasks = (partial(_score_proxy_model, candidate, job.seed, file, targets) for candidate in candidates)
    scores = list(training.context.executor.map_tasks("proxy", tasks))
    file.remove_file()
    return scores


def _score_proxy_model(overrides: dict[str, Any], seed: int, file: Location, targets: Targets) -> float:
    """Return the validation score of the proxy model with `overrides`, on the thumbnails in `file`."""
    thumbnails, is_present = list(file.require_arrays().values()), (targets.dense > 0).any(axis=0)
    if is_present.any() and not targets.is_regression:
        targets = Targets.from_dense(targets.task, targets.dense[:, is_present], targets.groups)
    job = load_job(adaptation.PROXY_JOB | {"seed": seed} | overrides)
    with suppress(RequestError):  # The images are too few or too uniform to compare layouts.
        with open_memory_training_set(thumbnails, targets) as training:
            encoder = learn_encoder(job, training)[0]
        signatures = np.stack(list(encoder.encode_images(thumbnails)))
        sums = (signatures @ signatures.T).astype(float)[None]
        classifier = ClassifierSettings(penalty=adaptation.PROXY_CLASSIFIER_PENALTY)
        return cross_validate(classifier, sums, targets, None, seed).validation_score
    return 0.0


def _probe_descriptors(job: Job, batch: ImageBatch, isolate: bool = False) -> Job:
    results = list(map_images(partial(load_row_pixels, job=job), batch, isolate))
    inputs = [result for result in results if not isinstance(result, Exception)]
    if not inputs:
        raise RequestError(f"the first training images cannot be read, such as {batch.ids[0]}: {results[0]}")
    widths = [pixels.shape[1] for pixels in inputs]
    return adaptation.resolve_external_descriptors(job, inputs[widths.index(max(widths, key=widths.count))])
