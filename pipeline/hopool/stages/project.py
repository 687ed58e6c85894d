"""Learn the projection that makes signatures compact: the principal directions of a sample of training signatures."""

from functools import partial

import numpy as np

from hopool.encoder.encoder import Encoder
from hopool.files import Location
from hopool.job.fingerprints import combine_hashes, compute_fingerprint
from hopool.job.loading import override_job
from hopool.job.settings import Job
from hopool.methods.classifiers.selection import cross_validate
from hopool.methods.numerics.arrays import Array, State, sample_stratified
from hopool.models.compactor import Compactor
from hopool.stages.blocks import compute_pairwise_sums, write_row_combinations
from hopool.stages.encode import encode_views
from hopool.stages.scan import Source
from hopool.stages.shards import EncoderReference
from hopool.stages.training_set import TrainingSet


def publish_encoder(cache: Location, encoder: Encoder) -> EncoderReference:
    """Write the encoder's parameters to the cache, where workers can load them."""
    reference = EncoderReference(encoder.job, cache / encoder.fingerprint, encoder.fingerprint)
    reference.arrays_file.load_or_compute_arrays(lambda: encoder.parameters)
    return reference


def learn_projection(encoder: Encoder, source: Source, training: TrainingSet) -> tuple[Encoder, Array]:
    """Return the encoder with a projection in its cache directory, and the digests of the images that gave it."""
    job = encoder.job

    def is_valid(state: State) -> bool:
        return Compactor(job, training.cache / _attach_projection(encoder, state["name"]).fingerprint).matrix.is_valid()

    settings = encoder.fingerprint, job.signatures.projection, job.signatures.sample, job.seed
    fit_state = partial(_fit_projection, encoder, source, training)
    state = training.load_or_fit_state("projection", settings, fit_state, is_valid)
    return _attach_projection(encoder, state["name"]), state["seen"]


def _attach_projection(encoder: Encoder, projection_fingerprint: Array) -> Encoder:
    return Encoder(encoder.job, encoder.parameters | {"projection": projection_fingerprint})


def _fit_projection(encoder: Encoder, source: Source, training: TrainingSet) -> State:
    job, context, size = encoder.job, training.context, encoder.job.signatures.projection
    sort_keys = combine_hashes(training.row_hashes, job.seed, 3)
    sampled = np.sort(sample_stratified(training.strata, sort_keys, job.signatures.sample))
    fingerprint = np.array([compute_fingerprint("projection", size, training.row_hashes[sampled])])
    directory = training.cache / _attach_projection(encoder, fingerprint).fingerprint
    full_job = override_job(job, {"signatures": {"projection": 0, "precision": "float16"}})
    reference = publish_encoder(training.cache, Encoder(full_job, encoder.parameters))
    encoded = encode_views(directory / "sample.zarr", reference, source, training.views[sampled])
    usable = encoded.find_usable()
    rows = encoded.select_rows(usable)
    sums = compute_pairwise_sums(context, "linear", rows, full_job.part_edges)
    with context.track_stage("find principal directions"):
        weights = _choose_part_weights(full_job, sums, training, sampled[usable])
        factors = compute_principal_factors(np.tensordot(weights, sums, axes=1), size)
    projection = Compactor(job, directory).matrix
    write_row_combinations(context, rows, factors, projection, np.repeat(weights, np.diff(full_job.part_edges)))
    projection.write_metadata()
    encoded.store.location.remove_tree()
    return {"name": fingerprint, "seen": training.get_digests(sampled)}


def _choose_part_weights(job: Job, sums: Array, training: TrainingSet, rows: Array) -> Array:
    """Return weights with a maximum of 1. They must be chosen now, as the projection mixes the parts."""
    weights = job.late_weights
    if weights is None and training.targets is not None:
        weights = list(
            cross_validate(job.classifier, sums, training.targets.take_rows(rows), None, job.seed).part_weights
        )
    return np.ones(len(sums)) if weights is None else np.divide(weights, max(weights))


def compute_principal_factors(gram: Array, size: int) -> Array:
    """Return (n_rows, size) combinations of rows that give their leading unit directions, padded with zeros."""
    values, vectors = np.linalg.eigh(gram)
    count = min(size, int((values > 1e-6 * values[-1]).sum()))
    factors = np.zeros((len(gram), size))
    factors[:, :count] = vectors[:, ::-1][:, :count] / np.sqrt(values[::-1][:count])
    return factors
