"""The registry of coders. A new coder is one module in `methods.coding` and one entry here."""

__lazy_modules__ = [
    "hopool.methods.coding.aggregators",
    "hopool.methods.coding.coders",
    "hopool.methods.coding.sparse_coding",
    "hopool.methods.pooling.tensors",
]

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hopool.methods.coding.aggregators import Fisher, Vlad, Vlag, Vlat, VlatMoments
from hopool.methods.coding.coders import HardCoder, LocalLinearCoder, LocalSoftCoder, SoftCoder
from hopool.methods.coding.sparse_coding import SparseCoder
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.pooling.tensors import count_unique_entries

type CoderFactory = Callable[[State, Any], Callable[[Array], Any]]


@dataclass(frozen=True)
class CoderKind:
    """A coder maps each descriptor to a code. One that `aggregates` maps all descriptors to their mean statistics."""

    make: CoderFactory  # takes the vocabulary's parameters and the [coder] table
    vocabulary_kinds: tuple[str, ...]  # the first is the default
    get_code_length: Callable[[int, int], int] = lambda word_count, descriptor_length: word_count
    aggregates: bool = False
    default_size: int = 800
    default_pca: int = 0


def _define_aggregator(
    make: CoderFactory, vocabulary_kind: str, get_length_per_word: Callable[[int], int], size: int, pca: int
) -> CoderKind:
    def get_code_length(word_count: int, descriptor_length: int) -> int:
        return word_count * get_length_per_word(descriptor_length)

    return CoderKind(make, (vocabulary_kind,), get_code_length, aggregates=True, default_size=size, default_pca=pca)


def _count_second_moments(length: int) -> int:
    return count_unique_entries(length, 2)


def _count_both_moments(length: int) -> int:
    return length + _count_second_moments(length)


CODERS = {
    "sparse": CoderKind(lambda state, coder: SparseCoder(state["words"], coder.alpha), ("dictionary", "kmeans")),
    "llc": CoderKind(lambda state, coder: LocalLinearCoder(state["words"], coder.neighbours), ("dictionary", "kmeans")),
    "lcsa": CoderKind(
        lambda state, coder: LocalSoftCoder(state["words"], coder.neighbours, coder.sigma), ("kmeans", "dictionary")
    ),
    "soft": CoderKind(lambda state, coder: SoftCoder(state["words"], coder.sigma), ("kmeans",)),
    "hard": CoderKind(lambda state, _: HardCoder(state["words"]), ("kmeans",)),
    "none": CoderKind(lambda *_: lambda descriptors: descriptors, ("none",), lambda _, length: length),
    "fisher": _define_aggregator(lambda state, _: Fisher(state), "mixture", lambda length: 2 * length, 256, 80),
    "vlad": _define_aggregator(lambda state, _: Vlad(state), "kmeans", lambda length: length, 256, 80),
    "vlat": _define_aggregator(lambda state, _: Vlat(state), "gaussians", _count_second_moments, 64, 80),
    "vlat_moments": _define_aggregator(lambda state, _: VlatMoments(state), "kmeans", _count_both_moments, 64, 32),
    "vlag": _define_aggregator(lambda state, _: Vlag(state), "gaussians", _count_both_moments, 64, 32),
}
