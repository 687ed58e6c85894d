"""The settings of a signature: descriptors, vocabulary, coder, fusion and pooling."""

__lazy_modules__ = ["hopool.methods.descriptors.registry", "hopool.methods.pooling.tensors"]

from collections import Counter
from functools import cached_property
from itertools import combinations_with_replacement
from math import factorial, prod
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from hopool.job.coders import CODERS
from hopool.job.section import CaseInsensitive, Fraction, ListOf, Section, make_choice_validator, normalize_case
from hopool.methods.descriptors.registry import DESCRIPTORS
from hopool.methods.pooling.tensors import count_unique_entries

# Descriptors that have their own positions, and whose length is unknown until one has been computed.
EXTERNAL_DESCRIPTORS = ("network", "embedding", "function", "stored", "channels")
DescriptorName = Annotated[str, make_choice_validator(lambda: [*DESCRIPTORS, *EXTERNAL_DESCRIPTORS])]
CoderName = Annotated[str, make_choice_validator(CODERS.keys)]
Exponent = Annotated[float, Field(gt=0, le=1)]
Trials = Annotated[int, Field(ge=1, le=10**9)]
PyramidLevel = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda value: value.lower().split("x") if isinstance(value, str) else value),
]
RESERVED_MODALITY_NAMES = ("main", "residual", "spatial", "angle")


class DescriptorSettings(Section):
    kind: DescriptorName = "sift"
    fuse: dict[DescriptorName, Fraction] = Field(default_factory=dict)
    smoothing: Annotated[float, Field(ge=0, le=4)] = 0.0
    root: bool = True
    floor: Annotated[float, Field(ge=0)] = 0.25
    pca: Annotated[int, Field(ge=0)] = 0
    whiten: bool = False
    coordinates: Fraction = 0.25
    centred: bool = False
    layers: Annotated[ListOf[int], Field(min_length=1, max_length=64)] = (-1,)
    unit: bool = True
    lengths: dict[DescriptorName, PositiveInt] = Field(default_factory=dict)

    @property
    def weights(self) -> dict[str, float]:
        return {self.kind: 1 - sum(self.fuse.values())} | dict(sorted(self.fuse.items()))

    @property
    def raw_length(self) -> int:
        placeholder_length = max(self.pca, 1)
        return sum(
            self.lengths.get(kind, placeholder_length) if kind in EXTERNAL_DESCRIPTORS else DESCRIPTORS[kind].length
            for kind in self.weights
        )

    @property
    def appearance_length(self) -> int:
        return self.pca or self.raw_length

    @property
    def length(self) -> int:
        return self.appearance_length + (2 if self.coordinates else 0)

    @property
    def is_signed(self) -> bool:
        is_centred = self.pca or (self.coordinates and self.centred)
        return bool(is_centred) or any(
            name in EXTERNAL_DESCRIPTORS or DESCRIPTORS[name].is_signed for name in self.weights
        )

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.kind in self.fuse or sum(self.fuse.values()) >= 1:
            raise ValueError(f"fuse must exclude {self.kind} and have weights that sum to less than 1; got {self.fuse}")
        if self.pca and self.pca > self.raw_length:
            raise ValueError(f"pca = {self.pca} exceeds the descriptor length, {self.raw_length}")
        if self.whiten and not self.pca:
            raise ValueError("whiten = true requires pca > 0, the number of components to keep")
        return self


class VocabularySettings(Section):
    kind: CaseInsensitive[Literal["dictionary", "kmeans", "mixture", "gaussians", "none"]]
    size: Annotated[int, Field(ge=1, le=100_000)]
    sample: Annotated[int, Field(ge=1, le=5_000_000)] | None = None
    steps: PositiveInt | None = None
    batch: PositiveInt | None = None
    variance_floor: PositiveFloat | None = None

    @property
    def n_sampled(self) -> int:
        return self.sample or max(200_000, 15 * self.size)


class CoderSettings(Section):
    kind: CoderName = "sparse"
    alpha: Annotated[float, Field(ge=0)] = 0.1
    neighbours: Annotated[int, Field(ge=1, le=256)] = 10
    sigma: PositiveFloat = 0.15


def _get_default_trials(pooling: dict[str, Any]) -> int:
    """Larger pooled values saturate at 1 after fewer trials, and first-order values are the largest."""
    if pooling.get("operator") != "at_n":
        return 50
    return 1 if pooling.get("order") == 1 else 25 * (pooling.get("top", 15) + 1) // 8


class PoolingSettings(Section):
    order: Annotated[int, Field(ge=1, le=12)]
    operator: Annotated[
        CaseInsensitive[Literal["average", "max", "gamma", "maxexp", "at_n"]],
        BeforeValidator(lambda value: "at_n" if value == "@n" else value),
    ]
    top: Annotated[int, Field(ge=1, le=4096)] = 15
    trials: Trials = Field(default_factory=_get_default_trials)
    gamma: Exponent = 0.5
    spectral: CaseInsensitive[Literal["none", "power", "maxexp", "log", "saturation"]] = "none"
    spectral_gamma: Exponent = 0.5
    spectral_trials: Trials = 50
    spectral_floor: PositiveFloat = 1e-3
    triangle: CaseInsensitive[Literal["bare", "weighted"]] = "bare"

    @property
    def selects_maxima(self) -> bool:
        return self.operator in ("max", "at_n")


class LayoutSettings(Section):
    """A pyramid with weight 0 is pooled cell by cell; one with a positive weight is a modality."""

    spatial: ListOf[PyramidLevel] = ()
    angles: ListOf[PositiveInt] = ()
    spatial_weight: Fraction = 0.0
    angle_weight: Fraction = 0.0

    @property
    def sizes(self) -> dict[str, int]:
        return {"spatial": sum(columns * rows for columns, rows in self.spatial), "angle": sum(self.angles)}

    @property
    def weights(self) -> dict[str, float]:
        return {"spatial": self.spatial_weight, "angle": self.angle_weight}

    @property
    def pooled_separately(self) -> list[str]:
        return [name for name, size in self.sizes.items() if size and not self.weights[name]]

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if (self.spatial_weight and not self.spatial) or (self.angle_weight and not self.angles):
            raise ValueError("spatial_weight > 0 requires layout.spatial, and angle_weight > 0 requires layout.angles")
        return self


class FusionSettings(Section):
    residual: Fraction
    drop: ListOf[str] = ("residual*residual",)
    balance: bool = True


def _get_raw_value(raw: dict[str, Any], table: str, key: str, default: Any) -> Any:
    values = raw.get(table)
    value = values.get(key, default) if isinstance(values, dict) else getattr(values, key, default)
    return normalize_case(value)


def _add_defaults(raw: dict[str, Any], table: str, **defaults: Any) -> dict[str, Any]:
    values = raw.get(table, {})
    return raw | {table: defaults | values} if isinstance(values, dict) else raw


class Channel(Section):
    """The settings that map pixels to codes."""

    descriptor: DescriptorSettings = Field(default_factory=DescriptorSettings)
    vocabulary: VocabularySettings
    coder: CoderSettings = Field(default_factory=CoderSettings)

    @model_validator(mode="before")
    @classmethod
    def _derive_channel_defaults(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        coder = CODERS.get(str(_get_raw_value(raw, "coder", "kind", "sparse")), CODERS["sparse"])
        raw = _add_defaults(raw, "vocabulary", kind=coder.vocabulary_kinds[0], size=coder.default_size)
        kind = _get_raw_value(raw, "descriptor", "kind", "sift")
        raw = _add_defaults(raw, "descriptor", coordinates=0.0) if kind in EXTERNAL_DESCRIPTORS else raw
        return _add_defaults(
            raw, "descriptor", pca=0 if kind in ("angle", "tone", "function", "stored") else coder.default_pca
        )

    @model_validator(mode="after")
    def _check_channel(self) -> Self:
        vocabulary, allowed = self.vocabulary, CODERS[self.coder.kind].vocabulary_kinds
        if vocabulary.kind not in allowed:
            raise ValueError(
                f"coder.kind = {self.coder.kind} needs vocabulary.kind = {' or '.join(allowed)}; got {vocabulary.kind}"
            )
        if vocabulary.kind != "none" and vocabulary.size > vocabulary.n_sampled:
            raise ValueError(
                f"vocabulary.size = {vocabulary.size:,} is more than the {vocabulary.n_sampled:,} descriptors sampled: "
                "lower it or raise vocabulary.sample"
            )
        if self.coder.kind in ("llc", "lcsa") and self.coder.neighbours > vocabulary.size:
            raise ValueError(f"coder.neighbours = {self.coder.neighbours} exceeds vocabulary.size = {vocabulary.size}")
        return self

    @property
    def code_length(self) -> int:
        return CODERS[self.coder.kind].get_code_length(self.vocabulary.size, self.descriptor.length)

    @property
    def aggregates(self) -> bool:
        return CODERS[self.coder.kind].aggregates

    @property
    def has_signed_codes(self) -> bool:
        return self.aggregates or (self.coder.kind == "none" and self.descriptor.is_signed)


class Modality(Channel):
    weight: Annotated[float, Field(gt=0, lt=1)] = 0.3


class Recipe(Channel):
    """The settings that map pixels to one signature part. Its descriptor, vocabulary and coder are modality `main`."""

    modalities: dict[str, Modality] = Field(default_factory=dict)
    layout: LayoutSettings = Field(default_factory=LayoutSettings)
    fusion: FusionSettings
    pooling: PoolingSettings

    @model_validator(mode="before")
    @classmethod
    def _derive_recipe_defaults(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        name = str(_get_raw_value(raw, "coder", "kind", "sparse"))
        aggregates = name in CODERS and CODERS[name].aggregates
        is_single_stage = _get_raw_value(raw, "pooling", "spectral", "none") == "none"
        operator = "at_n" if is_single_stage and not aggregates and name != "none" else "gamma"
        raw = _add_defaults(raw, "pooling", order=1 if aggregates else 2, operator=operator)
        is_main_method = name == "sparse" and is_single_stage and str(_get_raw_value(raw, "pooling", "order", 2)) == "2"
        return _add_defaults(raw, "fusion", residual=0.25 if is_main_method and not raw.get("modalities") else 0.0)

    @property
    def channels(self) -> dict[str, Channel]:
        return {"main": self, **dict(sorted(self.modalities.items()))}

    @property
    def weights(self) -> dict[str, float]:
        """Each modality's beta. The residual comes last, where a dense factor is cheapest."""
        others = {name: self.modalities[name].weight for name in sorted(self.modalities)}
        others |= self.layout.weights | {"residual": self.fusion.residual}
        return {"main": 1 - sum(others.values())} | {name: weight for name, weight in others.items() if weight}

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {name: channel.code_length for name, channel in self.channels.items()}
        sizes |= self.layout.sizes | {"residual": self.descriptor.appearance_length}
        return {name: sizes[name] for name in self.weights}

    @property
    def is_concatenated(self) -> bool:
        """Whether modalities are concatenated (equation 56), as they must be where one tensor is decomposed."""
        return self.coder.kind == "none" or self.pooling.spectral != "none"

    @cached_property
    def terms(self) -> list[tuple[str, ...]]:
        """The products of modalities that are pooled: the multinomial expansion of equation 39, less those dropped."""
        dropped = [Counter(name.strip() for name in term.split("*")) for term in self.fusion.drop]
        all_terms = combinations_with_replacement(self.weights, self.pooling.order)
        return [term for term in all_terms if not any(product <= Counter(term) for product in dropped)]

    def term_weight(self, term: tuple[str, ...]) -> float:
        """Return the weight of `term` in the kernel (the square of its factor in equation 51)."""
        counts = Counter(term).items()
        return factorial(len(term)) * prod(self.weights[name] ** count / factorial(count) for name, count in counts)

    def is_signed(self, modalities: tuple[str, ...]) -> bool:
        channels = self.channels
        return any(name == "residual" or (name in channels and channels[name].has_signed_codes) for name in modalities)

    @property
    def has_signed_signature(self) -> bool:
        return self.pooling.spectral != "none" or any(map(self.is_signed, self.terms))

    @cached_property
    def signature_length(self) -> int:
        sizes, cells = self.sizes, sum(self.layout.sizes[name] for name in self.layout.pooled_separately) or 1
        if self.is_concatenated:
            return cells * count_unique_entries(sum(sizes.values()), self.pooling.order)
        return cells * sum(
            prod(count_unique_entries(sizes[name], n) for name, n in Counter(t).items()) for t in self.terms
        )

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if message := self._find_fusion_error() or self._find_pooling_error():
            raise ValueError(message)
        return self

    def _find_fusion_error(self) -> str | None:
        dropped_names = {name.strip() for term in self.fusion.drop for name in term.split("*")}
        if invalid_names := [
            name for name in self.modalities if name in RESERVED_MODALITY_NAMES or not name.isidentifier()
        ]:
            return f"modality name {invalid_names[0]!r} must be an identifier other than {RESERVED_MODALITY_NAMES}"
        if unknown := dropped_names - {*self.weights, "residual"}:
            return f"fusion.drop names {min(unknown)!r}, but the modalities are {', '.join(self.weights)}"
        if self.weights["main"] <= 0:
            return (
                f"the modality, pyramid and residual weights must sum to less than 1; got {1 - self.weights['main']:g}"
            )
        if len(self.weights) > 1 and any(channel.aggregates for channel in self.channels.values()):
            return "Fisher, VLAD, VLAT and VLAG have no codes to take products of: use descriptor.fuse or a late table"
        if self.fusion.residual and self.coder.kind == "none":
            return (
                f"fusion.residual = {self.fusion.residual} requires a coder to reconstruct from; got coder.kind = none"
            )
        if self.is_concatenated and dropped_names - {"residual"}:
            return "coder-free and spectral pooling make one tensor of all modalities, so fusion.drop cannot apply"
        if len(self.weights) ** self.pooling.order > 10**6:
            return f"{len(self.weights)} modalities give too many terms at pooling.order = {self.pooling.order}"
        return None if self.terms else f"fusion.drop = {list(self.fusion.drop)} removes every term"

    def _find_pooling_error(self) -> str | None:
        pooling, coder = self.pooling, self.coder.kind
        if self.aggregates and (pooling.order != 1 or pooling.spectral != "none"):
            return f"coder.kind = {coder} requires pooling.order = 1 and pooling.spectral = none"
        if self.aggregates and pooling.operator not in ("average", "gamma"):
            return f"coder.kind = {coder} requires pooling.operator = gamma or average; got {pooling.operator}"
        if pooling.spectral != "none" and pooling.selects_maxima:
            return f"pooling.spectral requires pooling.operator = average, gamma or maxexp; got {pooling.operator}"
        if pooling.spectral != "none" and pooling.order == 1:
            return f"pooling.spectral = {pooling.spectral} requires pooling.order >= 2; got 1"
        if pooling.spectral == "log" and pooling.order != 2:
            return f"pooling.spectral = log requires pooling.order = 2; got {pooling.order}"
        if pooling.selects_maxima and self.is_concatenated and self.is_signed(tuple(self.weights)):
            return f"pooling.operator = {pooling.operator} cannot pool these signed descriptors: use gamma"
        return None


class LateRecipe(Recipe):
    """A further part of the signature. With `weight` None, cross-validation selects its weight."""

    weight: Fraction | None = None
