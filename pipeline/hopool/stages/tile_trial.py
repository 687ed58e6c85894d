"""Decide whether tiles describe large images better than shrinking does, by cross-validating a proxy model of each."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hopool.data.sources.reading import Row
from hopool.encoder import adaptation
from hopool.encoder.encoder import Encoder
from hopool.encoder.regions import RegionPool
from hopool.errors import RequestError
from hopool.job.fingerprints import combine_hashes
from hopool.job.loading import load_job
from hopool.job.settings import ClassifierSettings, Job
from hopool.methods.classifiers.selection import cross_validate
from hopool.methods.numerics.arrays import Array, State, sample_stratified, split_range
from hopool.stages.images import ImageBatch, map_images
from hopool.stages.learn import learn_encoder
from hopool.stages.regions import iter_region_features
from hopool.stages.training_set import TrainingSet

TILE_SIZE = adaptation.REFERENCE_SIDE
MIN_IMAGES, MAX_IMAGES, MAX_CLASSES, MAX_TILES = 16, 80, 8, 128
IMAGES_PER_TASK = 4
MIN_GAIN = 0.1  # in validation score; with under 100 images, one over the root of their number
_PROXY_PART = {"coder.kind": "fisher", "vocabulary": {"size": 32, "sample": 20_000, "steps": 10}}
# A small defect often differs in tone alone.
PROXY_JOB = _PROXY_PART | {
    "adapt": None,
    "grid": {"steps": [8], "radii": [8]},
    "descriptor": {"pca": 48, "coordinates": 0},
    "late.tone": _PROXY_PART | {"descriptor": {"kind": "tone", "pca": 32, "coordinates": 0}},
}


def choose_tile_size(job: Job, summary: State, training: TrainingSet) -> int | None:
    """Return a tile size if the images that `summary` describes are much shrunk, and tiles are clearly better."""
    is_large = summary.get("shrink_factor", 1) >= adaptation.MIN_REPORTED_SHRINK_FACTOR
    if job.image.tile_size or not is_large or training.targets is None or len(training.views) < MIN_IMAGES:
        return None
    job = adaptation.apply_summary(job, summary)
    state = training.load_or_fit_state("adaptation", ("tiles", job.image, job.seed), partial(_run_trial, job, training))
    shrunk_score, tiled_score = state["scores"]
    is_better = tiled_score - shrunk_score > _compute_min_gain(len(state["seen"]))
    if not np.isnan(tiled_score):
        training.context.add_note(
            f"a small model scores {tiled_score:.2f} on tiles and {shrunk_score:.2f} on shrunk images, "
            + (f"so image.tile_size = {TILE_SIZE}" if is_better else "so the images are shrunk")
        )
    return TILE_SIZE if is_better else None


def _compute_min_gain(image_count: int) -> float:
    return max(MIN_GAIN, image_count**-0.5)


def _run_trial(job: Job, training: TrainingSet) -> State:
    assert training.targets is not None
    candidates = np.flatnonzero(np.isin(training.strata, np.argsort(-np.bincount(training.strata))[:MAX_CLASSES]))
    sort_keys = combine_hashes(training.row_hashes[candidates], job.seed, 4)
    rows = candidates[sample_stratified(training.strata[candidates], sort_keys, MAX_IMAGES)]
    subset = replace(training, views=training.views[rows], targets=training.targets.take_rows(rows))
    settings = PROXY_JOB | job.model_dump(
        include={"seed": True, "image": True, "data": {"path_pattern", "label_level"}}
    )
    scores = [_score_proxy_model(load_job(settings), subset), np.nan]
    if scores[0] + _compute_min_gain(len(rows)) < 1:
        scores[1] = _score_proxy_model(load_job(settings, {"image.tile_size": TILE_SIZE}), subset)
    return {"scores": np.array(scores), "seen": training.get_digests(rows)}


def _score_proxy_model(job: Job, training: TrainingSet) -> float:
    assert training.targets is not None
    with suppress(RequestError):  # The images are too uniform to learn a vocabulary from.
        parameters = learn_encoder(job, training)[0].parameters
        rows = np.arange(len(training.views))
        batches = [rows[span] for span in split_range(0, len(rows), IMAGES_PER_TASK)]
        tasks = (partial(_encode_batch, job, parameters, training.select_batch(batch)) for batch in batches)
        results = training.context.run_stage("try tiles", tasks, list(map(len, batches)), "images", reads_images=True)
        signatures = np.stack(list(chain.from_iterable(results)))
        sums = np.array([part @ part.T for part in np.split(signatures, job.part_edges[1:-1], axis=1)], float)
        classifier = ClassifierSettings(penalty=adaptation.PROXY_CLASSIFIER_PENALTY)
        return cross_validate(classifier, sums, training.targets, [0.5, 0.5], job.seed).validation_score
    return 0.0


def _encode_batch(job: Job, parameters: State, batch: ImageBatch, isolate: bool = False) -> list[Array]:
    results = map_images(partial(_encode_sample, job, parameters), batch, isolate)
    return [np.zeros(job.full_length, np.float32) if isinstance(result, Exception) else result for result in results]


def _encode_sample(job: Job, parameters: State, content: Any, row: Row) -> Array:
    encoder, regions = Encoder(job, parameters), iter_region_features(job, content, row, limit=MAX_TILES)
    return RegionPool(job, (encoder.compute_signature(features) for _, features in regions)).compute_signature()
