"""The settings of a job: inputs, split, signature and classifier."""

__lazy_modules__ = ["hopool.methods.descriptors.grid"]

import re
from collections.abc import Collection
from functools import cached_property, reduce
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr, field_validator, model_validator

from hopool.files import Location, reject_url_credentials
from hopool.job.origin import JobOrigin, Provenance
from hopool.job.recipe import EXTERNAL_DESCRIPTORS, Channel, LateRecipe, Recipe
from hopool.job.section import CaseInsensitive, Fraction, ListOf, Section
from hopool.methods.descriptors.grid import check_scales

MAX_SIGNATURE_LENGTH = 2**26
MAX_ARRAY_SIZE = 2**28  # of a vocabulary or a decomposed tensor
PATH_PATTERN_GROUPS = ("label", "group", "split", "channel")


class DataSettings(Section):
    labels: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    id_column: str | None = None
    label_column: str | None = None
    concept_columns: ListOf[str] = ()
    group_column: str | None = None
    split_column: str | None = None
    box_columns: Annotated[ListOf[str], Field(min_length=4, max_length=4)] | None = None
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    multi_label: bool | None = None
    blank: CaseInsensitive[Literal["unknown", "negative"]] | None = None
    match_case: bool | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"
    task: CaseInsensitive[Literal["classification", "regression"]] | None = None
    label_level: CaseInsensitive[Literal["image", "group"]] = "image"
    path_pattern: str | None = None
    image_column: str | None = None
    boxes: bool = False
    unknown_labels: ListOf[str] = ()

    @field_validator("path_pattern")
    @classmethod
    def _check_path_pattern(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        try:
            names = re.compile(pattern).groupindex.keys()
        except (re.error, OverflowError) as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from None
        if not names or names - set(PATH_PATTERN_GROUPS):
            raise ValueError(
                f"expected named groups among {', '.join(PATH_PATTERN_GROUPS)}, such as (?P<label>[a-z]+); "
                f"{pattern!r} has {', '.join(names) or 'none'}"
            )
        return pattern

    @property
    def pattern_groups(self) -> Collection[str]:
        return re.compile(self.path_pattern or "").groupindex

    @property
    def has_channel_files(self) -> bool:
        return "channel" in self.pattern_groups

    @property
    def combines_files(self) -> bool:
        """Whether a sample consists of several files."""
        return self.has_channel_files or self.label_level == "group"

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.label_level == "group" and (self.boxes or self.box_columns):
            raise ValueError("label_level = group cannot be combined with boxes or box_columns")
        return self


class StorageSettings(Section):
    endpoint: str | None = None
    profile: str | None = None
    source_endpoint: str | None = None
    source_profile: str | None = None
    anonymous: bool = False

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        for url in filter(None, (self.endpoint, self.source_endpoint)):
            reject_url_credentials(url)
            if not url.startswith(("http://", "https://")):
                raise ValueError(f"an endpoint must start with https:// or http://; got {url!r}")
        return self

    def locate_source(self, url: Any) -> Location:
        profile = None if self.anonymous else self.source_profile or self.profile
        endpoint = self.source_endpoint or self.endpoint
        return Location.parse(url, endpoint=endpoint, profile=profile, anonymous=self.anonymous)

    def locate_output(self, url: Any) -> Location:
        return Location.parse(url, endpoint=self.endpoint, profile=self.profile)


class SplitSettings(Section):
    train_per_class: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    test_fraction: Fraction = 0.25
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    train: ListOf[str] = ()
    test: ListOf[str] = ()
    group_near_duplicates: bool = True

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.folds and (self.train_per_class or self.test_per_class):
            raise ValueError(f"folds = {self.folds} cannot be combined with train_per_class or test_per_class")
        return self


class ImageSettings(Section):
    max_side: Annotated[int, Field(ge=0)] = 400
    min_side: Annotated[int, Field(ge=0, le=4000)] = 64
    max_area: PositiveInt | None = None
    max_pixels: Annotated[int, Field(ge=1, le=178_000_000)] = 178_000_000
    page: Annotated[int, Field(ge=0)] | None = None
    bands: ListOf[Annotated[int, Field(ge=0)]] | None = None
    value_range: ListOf[float] | None = None
    clip: bool = True
    channels: ListOf[str] | None = None
    channel_ranges: tuple[tuple[float, float], ...] | None = None
    pyramid_level: Annotated[int, Field(ge=0)] = 0
    tile_size: Annotated[int, Field(ge=32, le=2048)] | None = None
    tile_pooling: CaseInsensitive[Literal["max", "mean"]] = "max"
    min_tile_contrast: Fraction = 0.04

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        ranges = self.channel_ranges
        if ranges and (len(ranges) != len(self.channels or ()) or any(black >= white for black, white in ranges)):
            raise ValueError(f"channel_ranges needs [black, white] with black < white for each channel; got {ranges}")
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise ValueError(f"bands must list 1 band (grey) or 3 (red, green, blue); got {list(self.bands)}")
        if self.value_range is not None and (len(self.value_range) != 2 or self.value_range[0] >= self.value_range[1]):
            raise ValueError(f"value_range must be [black, white] with black < white; got {list(self.value_range)}")
        return self


class GridSettings(Section):
    steps: ListOf[int] = (4, 4, 6, 8, 10, 12)
    radii: ListOf[int] = (8, 12, 16, 24, 32, 40)
    max_patches: Annotated[int, Field(ge=100, le=2_000_000)] = 100_000

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        check_scales(self.steps, self.radii)
        return self


class NetworkSettings(Section):
    name: str = "facebook/dinov2-small"
    sides: Annotated[ListOf[Annotated[int, Field(ge=32, le=2048)]], Field(min_length=1, max_length=8)] = (224,)
    precision: CaseInsensitive[Literal["auto", "float32", "bfloat16"]] = "auto"
    batch: Annotated[int, Field(ge=1, le=1024)] = 8
    weights: str | None = None


class FunctionSettings(Section):
    name: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    source: str | None = None
    answer: tuple[float, ...] | None = None


class AdaptSettings(Section):
    """Which settings are chosen from a sample of the training images."""

    colour: bool = False
    scales: bool = False
    layout: bool = False
    mirror: bool = False
    companions: bool = False
    intensity: bool = False
    tiles: bool = False


class SignatureSettings(Section):
    keep_test: bool = True
    mirror: bool = False
    precision: CaseInsensitive[Literal["float32", "float16", "int8"]] = "float32"
    projection: Annotated[int, Field(ge=0, le=8192)] = 0
    sample: Annotated[int, Field(ge=2, le=10_000)] = 4096


class ClassifierSettings(Section):
    kind: CaseInsensitive[Literal["kda", "ridge", "svm"]] = "kda"
    kernel: CaseInsensitive[Literal["linear", "chi2", "intersection"]] = "linear"
    penalty: PositiveFloat | None = None
    rho: PositiveFloat | None = None
    solver: CaseInsensitive[Literal["auto", "exact", "iterative"]] = "auto"
    landmarks: Annotated[int, Field(ge=16, le=8192)] = 2048
    passes: PositiveInt = 60
    tolerance: PositiveFloat = 1e-3

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.kind == "svm" and self.solver == "iterative":
            raise ValueError("solver = iterative requires kind = kda or ridge; got svm")
        return self


class TrainSettings(Section):
    flip: bool = False
    max_unlabelled: Annotated[int, Field(ge=0, le=10_000)] = 4096


class MetricSettings(Section):
    ap: CaseInsensitive[Literal["step", "area", "11-point"]] | None = None


class LimitSettings(Section):
    failed_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    shard_rows: Annotated[int, Field(ge=1, le=4096)] | None = None


class Job(Recipe):
    """All settings of a run. The job's recipe gives the signature part `main`, and each `late` table one more part."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: DataSettings = Field(default_factory=DataSettings)
    storage: StorageSettings = Field(default_factory=StorageSettings)
    split: SplitSettings = Field(default_factory=SplitSettings)
    image: ImageSettings = Field(default_factory=ImageSettings)
    grid: GridSettings = Field(default_factory=GridSettings)
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    function: FunctionSettings = Field(default_factory=FunctionSettings)
    late: dict[str, LateRecipe] = Field(default_factory=dict)
    if_colour: dict[str, LateRecipe] = Field(default_factory=dict)
    companions: dict[str, LateRecipe] = Field(default_factory=dict)
    adapt: AdaptSettings = Field(default_factory=AdaptSettings)
    signatures: SignatureSettings = Field(default_factory=SignatureSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    classifier: ClassifierSettings = Field(default_factory=ClassifierSettings)
    metrics: MetricSettings = Field(default_factory=MetricSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    _provenance: Provenance = PrivateAttr(Provenance())

    @property
    def origin(self) -> JobOrigin | None:
        """The preset and overrides that the job was loaded from, before any `override_job`."""
        return self._provenance.origin

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages to log at the start of a run, such as which parts of the preset the overrides dropped."""
        return self._provenance.notes

    def attach_origin(self, origin: JobOrigin | None, notes: tuple[str, ...]) -> Self:
        """Return a copy of the job with this `origin` and these `notes`."""
        job = self.model_copy()
        job._provenance = Provenance(origin, notes)
        return job

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted `key`, such as `coder.alpha`."""
        return reduce(getattr, key.split("."), self)

    @property
    def possible_late_parts(self) -> set[str]:
        """The names of the late parts, with those that adaptation may add."""
        names = set(self.late)
        if self.adapt.companions:
            names.update(self.companions)
        if self.adapt.colour:
            names.update(self.if_colour)
        return names

    @property
    def parts(self) -> dict[str, Recipe]:
        return {"main": self, **dict(sorted(self.late.items()))}

    @property
    def all_channels(self) -> dict[str, Channel]:
        return {
            f"{part}.{name}": channel
            for part, recipe in self.parts.items()
            for name, channel in recipe.channels.items()
        }

    @property
    def full_length(self) -> int:
        """The signature length before projection."""
        return sum(recipe.signature_length for recipe in self.parts.values())

    @property
    def part_edges(self) -> list[int]:
        """Part i spans the features edges[i]:edges[i + 1]. A projected signature has one part."""
        if self.signatures.projection:
            return [0, self.signatures.projection]
        return list(accumulate((recipe.signature_length for recipe in self.parts.values()), initial=0))

    @property
    def n_features(self) -> int:
        return self.part_edges[-1]

    @property
    def late_weights(self) -> list[float] | None:
        """The parts' weights, or None if cross-validation is to choose them."""
        if self.signatures.projection:
            return [1.0]
        weights = [part.weight for _, part in sorted(self.late.items()) if part.weight is not None]
        return [1 - sum(weights), *weights] if len(weights) == len(self.late) else None

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The descriptor kinds of all channels."""
        return frozenset(kind for channel in self.all_channels.values() for kind in channel.descriptor.weights)

    @property
    def uses_colour(self) -> bool:
        return bool(self.kinds & {"opponent", "colour", *EXTERNAL_DESCRIPTORS})

    @property
    def reads_channels(self) -> bool:
        """Whether a descriptor takes every channel of a multi-channel image, as opposed to a grey or RGB mix."""
        return bool(self.kinds & {"channels", "function"})

    @property
    def pools_regions(self) -> bool:
        """Whether a signature is pooled over several images or tiles."""
        return bool(self.image.tile_size) or self.data.label_level == "group"

    @property
    def uses_external(self) -> bool:
        return not self.kinds.isdisjoint(EXTERNAL_DESCRIPTORS)

    @property
    def uses_network(self) -> bool:
        return bool(self.kinds & {"network", "embedding"})

    @property
    def reads_arrays(self) -> bool:
        return "stored" in self.kinds

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        names = self.late | self.if_colour | self.companions
        if invalid_names := [name for name in names if name == "main" or not name.isidentifier()]:
            raise ValueError(f"late table name {invalid_names[0]!r} must be an identifier other than main")
        weights = [recipe.weight or 0 for recipe in self.late.values()]
        if len({recipe.weight is None for recipe in self.late.values()}) > 1 or sum(weights) > 1:
            raise ValueError(
                f"late.NAME.weight must be set for all of {', '.join(self.late)} or none, and sum to at most 1"
            )
        if ("function" in self.kinds) != (self.function.name is not None):
            raise ValueError("descriptor.kind = function and function.name = MODULE:FUNCTION require each other")
        if self.reads_arrays and (len(self.kinds) > 1 or self.train.flip or self.data.box_columns or self.data.boxes):
            raise ValueError("descriptor.kind = stored has no pixels: it excludes other kinds, train.flip and boxes")
        if self.reads_arrays and (self.image.tile_size or self.data.has_channel_files):
            raise ValueError("descriptor.kind = stored has no pixels: it excludes image.tile_size and channels")
        if self.signatures.mirror and self.uses_external:
            raise ValueError("signatures.mirror supports only built-in descriptors: use train.flip")
        if self.signatures.projection >= self.full_length and not self.uses_external:
            raise ValueError(
                f"signatures.projection = {self.signatures.projection:,} must be less than "
                f"the signature length, {self.full_length:,}"
            )
        is_signed = self.signatures.projection or any(part.has_signed_signature for part in self.parts.values())
        if self.classifier.kernel != "linear" and is_signed:
            raise ValueError(
                f"classifier.kernel = {self.classifier.kernel} needs non-negative values; the signature is signed: "
                "use the linear kernel, or codes with fusion.residual = 0, no spectral stage and no projection"
            )
        self._check_sizes()
        return self

    def _check_sizes(self) -> None:
        arrays = [("the signature", self.full_length, MAX_SIGNATURE_LENGTH, "vocabulary.size or pooling.order")]
        for recipe in self.parts.values():
            if recipe.is_concatenated:
                tensor_size = sum(recipe.sizes.values()) ** recipe.pooling.order
                arrays.append(("the full tensor", tensor_size, MAX_ARRAY_SIZE // 8, "descriptor.pca or pooling.order"))
        for channel in self.all_channels.values():
            if channel.coder.kind == "vlag":
                metric_size = channel.code_length**2 // channel.vocabulary.size
                arrays.append(("VLAG's metrics", metric_size, MAX_ARRAY_SIZE, "descriptor.pca or vocabulary.size"))
        for name, size, limit, keys in arrays:
            if size > limit:
                raise ValueError(
                    f"{name} would have {size:,} values ({format_size(4 * size)}), too many for a worker's memory; "
                    f"the limit is {limit:,}: lower {keys}"
                )


def format_size(size: float) -> str:
    """Format `size`, in bytes, with a decimal unit.

    >>> format_size(1_691_200)
    '1.7 MB'
    """
    power = min((len(str(int(size))) - 1) // 3, 5)
    return f"{size / 1000**power:,.{1 if power else 0}f} {('B', 'KB', 'MB', 'GB', 'TB', 'PB')[power]}"
