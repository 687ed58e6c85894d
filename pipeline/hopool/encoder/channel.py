"""One channel of a recipe: sampling its descriptors, learning its PCA and vocabulary, and constructing its coder."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from hopool.encoder.features import ImageFeatures
from hopool.job.coders import CODERS
from hopool.job.fingerprints import combine_hashes
from hopool.job.recipe import Channel, CoderSettings, DescriptorSettings
from hopool.methods.descriptors.layout import append_coordinates
from hopool.methods.numerics.arrays import Array, State, sample_stratified
from hopool.methods.numerics.learning import Learner, MapSpans, learn_from_spans
from hopool.methods.vocabularies import dictionary, kmeans, mixture
from hopool.methods.vocabularies.gaussians import WordGaussians
from hopool.methods.vocabularies.pca import PrincipalComponents, project_descriptors

DESCRIPTORS_PER_IMAGE = 200


def prepare_descriptors(raw: Array, positions: Array, settings: DescriptorSettings, parameters: State) -> Array:
    """Apply PCA and spatial coordinate coding to `raw` (n, length), as `settings` requests."""
    x = project_descriptors(raw, parameters) if settings.pca else raw
    if settings.coordinates:
        return append_coordinates(x, positions, settings.coordinates, settings.centred)
    return np.ascontiguousarray(x)


def plan_sample(channel: Channel, row_hashes: Array, strata: Array, seed: int) -> tuple[Array, int]:
    """Return the indices of a stratified sample of images, and the number of descriptors to sample from each."""
    sample_size = channel.vocabulary.n_sampled
    image_count = max(sample_size // DESCRIPTORS_PER_IMAGE, len(np.unique(strata)))
    indices = sample_stratified(strata, combine_hashes(row_hashes, seed, 1), image_count)
    return indices, ceil(sample_size / len(indices))


def sample_descriptors(features: ImageFeatures, settings: DescriptorSettings, count: int, seed: list[int]) -> Array:
    """Return up to `count` rows of shape (length + 2,): a raw descriptor followed by its position."""
    values, positions = features.get_descriptors(settings)
    indices = np.random.default_rng(seed).choice(len(values), min(count, len(values)), replace=False)
    return np.hstack([values[indices], positions[indices]])


def make_coder(coder: CoderSettings, parameters: State) -> Callable[[Array], Any]:
    return CODERS[coder.kind].make(parameters, coder)


def _make_coder_from_words(coder: CoderSettings, words: Array) -> Callable[[Array], Any]:
    return make_coder(coder, {"words": words})


def make_vocabulary_learners(channel: Channel, seed: int) -> list[Learner]:
    """Return the learners that produce the channel's vocabulary when run in sequence."""
    vocabulary = channel.vocabulary
    size, steps = vocabulary.size, vocabulary.steps
    initial_kmeans = kmeans.KMeans(size, mixture.KMEANS_STEPS, seed)
    match vocabulary.kind:
        case "dictionary":
            is_sparse = channel.coder.kind == "sparse"
            learner = dictionary.OnlineDictionary(
                size,
                partial(_make_coder_from_words, channel.coder),
                unit_atoms=is_sparse,
                step_count=steps or dictionary.STEPS,
                batch_size=vocabulary.batch or dictionary.get_default_batch_size(size),
                seed=seed,
            )
            return [learner] if is_sparse else [initial_kmeans, learner]
        case "kmeans":
            return [kmeans.KMeans(size, steps or kmeans.STEPS, seed)]
        case "mixture":
            return [initial_kmeans, mixture.Mixture(size, steps or mixture.STEPS, vocabulary.variance_floor)]
        case "gaussians":
            return [kmeans.KMeans(size, steps or kmeans.STEPS, seed), WordGaussians(channel.coder.kind == "vlag")]
    return []


def _make_pca_learners(settings: DescriptorSettings) -> list[Learner]:
    return [PrincipalComponents(settings.pca, settings.whiten)] if settings.pca else []


def needs_learning(channel: Channel) -> bool:
    return bool(channel.descriptor.pca) or channel.vocabulary.kind != "none"


def count_steps(channel: Channel, row_count: int) -> int:
    """Return the number of times that `learn_channel` calls `map_spans`."""
    learners = _make_pca_learners(channel.descriptor) + make_vocabulary_learners(channel, seed=0)
    return sum(1 + len(learner.plan_steps(row_count)) for learner in learners)


def _call_on_raw(function: Callable[[Array], State], rows: Array) -> State:
    return function(rows[:, :-2])


def _call_on_prepared(
    settings: DescriptorSettings, parameters: State, function: Callable[[Array], State], rows: Array
) -> State:
    return function(prepare_descriptors(rows[:, :-2], rows[:, -2:], settings, parameters))


def learn_channel(channel: Channel, seed: int, row_count: int, map_spans: MapSpans) -> State:
    """Learn the PCA and then the vocabulary, from a shuffled sample of the rows that `sample_descriptors` returns."""

    def wrap_mapper(adapter: Callable[..., State]) -> MapSpans:
        return lambda function, spans: map_spans(partial(adapter, function), spans)

    pca = learn_from_spans(_make_pca_learners(channel.descriptor), row_count, wrap_mapper(_call_on_raw))
    map_prepared = wrap_mapper(partial(_call_on_prepared, channel.descriptor, pca))
    return pca | learn_from_spans(make_vocabulary_learners(channel, seed), row_count, map_prepared)
