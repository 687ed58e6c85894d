"""Fit everything that precedes encoding: adaptive settings, vocabularies and any projection. It needs no labels."""

from dataclasses import dataclass

import numpy as np

from hopool.encoder.encoder import Encoder
from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array
from hopool.stages.adapt import resolve_adaptive_settings
from hopool.stages.context import RunContext
from hopool.stages.learn import learn_encoder
from hopool.stages.project import learn_projection, publish_encoder
from hopool.stages.shards import EncoderReference
from hopool.stages.training_set import TrainingSet


@dataclass(frozen=True)
class PreparedEncoder:
    encoder: Encoder
    reference: EncoderReference
    store: Location
    seen_digests: Array  # of the images that any of it was learnt from
    projection_digests: Array  # of those that its projection was learnt from

    @property
    def job(self) -> Job:
        return self.encoder.job

    def copy_projection(self, model_directory: Location) -> None:
        projection = self.reference.directory / "projection"
        for name in projection.list_tree():
            (model_directory / "projection" / name).write_bytes((projection / name).read_bytes() or b"")


def prepare_encoder(run: RunContext, job: Job, training: TrainingSet) -> PreparedEncoder:
    job = resolve_adaptive_settings(job, training)
    encoder, seen_digests = learn_encoder(job, training)
    projection_digests = seen_digests[:0]
    if job.signatures.projection:
        encoder, projection_digests = learn_projection(encoder, run.source, training)
    store = run.directory / f"signatures/{encoder.fingerprint}.zarr"
    seen_digests = np.union1d(seen_digests, projection_digests)
    return PreparedEncoder(encoder, publish_encoder(run.cache, encoder), store, seen_digests, projection_digests)
