"""Resolve the settings that depend on the training images: value range, parts, scales, layout, descriptor lengths."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hopool.encoder.features import extract_features
from hopool.encoder.function import identify_function
from hopool.encoder.network import load_network
from hopool.job.loading import merge_overrides, override_job, read_channel_parts
from hopool.job.recipe import EXTERNAL_DESCRIPTORS
from hopool.job.settings import GridSettings, Job
from hopool.methods.descriptors.registry import compute_luminance
from hopool.methods.intensity.ranges import estimate_shared_range
from hopool.methods.intensity.repair import ValueStatistics
from hopool.methods.numerics.arrays import Array, sample_stratified

STATISTICS_IMAGES = 64  # enough to resolve colour, scales and the value range
MIN_COLOUR_FRACTION = 0.25  # of the images, for the colour parts to be added
REFERENCE_SIDE = 256  # the longer side that a preset's grid is designed for
MIN_REPORTED_SHRINK_FACTOR = 3
# The layout is chosen by cross-validating a proxy model: a small version of the default method on thumbnails.
PROXY_CLASSES, PROXY_IMAGES, PROXY_SIDE = 30, 600, 128
PROXY_CLASSIFIER_PENALTY = 0.03
PROXY_JOB = {
    "image": {"min_side": 0, "value_range": [0, 1]},  # Thumbnails are already preprocessed.
    "grid": {"steps": [4, 8], "radii": [8, 16]},
    "vocabulary": {"size": 128, "sample": 30_000, "steps": 12},
    "pooling": {"top": 3, "trials": 15},
}
LAYOUTS = ({"coordinates": 0.25, "centred": False}, {"coordinates": 0.0}, {"coordinates": 0.5, "centred": True})
NO_COORDINATES = 1  # an index of LAYOUTS
MIRRORED = {"descriptor": LAYOUTS[0], "signatures.mirror": True}
MIN_LAYOUT_GAIN = 0.01  # in validation score, for another layout to replace the first


class ImageStatistics(NamedTuple):
    side: int
    has_colour: bool
    thumbnail: Array  # grey, for the proxy model
    value_statistics: ValueStatistics | None  # None for an 8-bit image
    shrink_factor: float
    channels: dict[str, ValueStatistics]  # empty for a grey or RGB image


def detect_colour(pixels: Array) -> bool:
    """Return whether the image has an overall tint, or channels that are not all linear in its brightness."""
    if pixels.ndim == 2:
        return False
    subsampled = pixels[::3, ::3]
    covariance = np.cov(subsampled.reshape(-1, 3).T, ddof=0)
    has_tint = np.ptp(subsampled.mean(axis=(0, 1))) > 0.05 * subsampled.mean()
    return bool(has_tint or np.linalg.eigvalsh(covariance)[1] > 1e-3 * covariance.trace())


def compute_image_statistics(
    pixels: Array, value_statistics: ValueStatistics | None, shrink_factor: float, channels: dict[str, ValueStatistics]
) -> ImageStatistics:
    """Summarize one preprocessed image. Its range may be its own: the proxy model is invariant to gain and offset."""
    grey = pixels if pixels.ndim == 2 else compute_luminance(np.moveaxis(pixels, 2, 0))
    thumbnail = Image.fromarray(np.ascontiguousarray(grey))
    thumbnail.thumbnail((PROXY_SIDE, PROXY_SIDE), Image.Resampling.BILINEAR, reducing_gap=None)
    has_colour = not channels and detect_colour(pixels)
    return ImageStatistics(
        max(grey.shape), has_colour, np.asarray(thumbnail, np.float32), value_statistics, shrink_factor, channels
    )


def is_adaptive(job: Job) -> bool:
    return not job.reads_arrays and (job.data.has_channel_files or any(is_enabled for _, is_enabled in job.adapt))


def sample_adaptation_rows(strata: Array, sort_keys: Array, seed: int, needs_proxy: bool) -> Array:
    """Return the training rows to examine, taken evenly from the largest PROXY_CLASSES classes or more."""
    classes, sizes = np.unique(strata, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(classes)), -np.minimum(sizes, 20)))
    class_count = max(PROXY_CLASSES, np.searchsorted(sizes[order].cumsum(), PROXY_IMAGES) + 1)
    rows = np.flatnonzero(np.isin(strata, classes[order[:class_count]]))
    return rows[sample_stratified(strata[rows], sort_keys[rows], PROXY_IMAGES if needs_proxy else STATISTICS_IMAGES)]


def list_proxy_candidates(job: Job, strata: Array, rows: Array) -> list[dict[str, Any]]:
    """Return each layout and then the first one mirrored, unless a class outside `rows` may need left and right."""
    candidates: list[dict[str, Any]] = [{"descriptor": layout} for layout in LAYOUTS]
    if job.adapt.mirror and not job.uses_external and np.isin(strata, strata[rows]).all():
        candidates.append(MIRRORED)
    return candidates


def summarize_sample(statistics: Sequence[ImageStatistics], proxy_scores: Sequence[float]) -> dict[str, Any]:
    """Return the state to cache. States of format 1 have no `value_range`, `is_8_bit` or `shrink_factor`."""
    gains = np.nan_to_num(np.subtract(proxy_scores, proxy_scores[0])) if len(proxy_scores) else np.zeros(1)
    layout_gains, mirror_gains = np.split(gains, [len(LAYOUTS)])
    colour_count = sum(image.has_colour for image in statistics)
    value_range = estimate_shared_range([image.value_statistics for image in statistics if image.value_statistics])
    return {
        "side": np.median([image.side for image in statistics] or [REFERENCE_SIDE]),
        "has_colour": colour_count >= MIN_COLOUR_FRACTION * max(len(statistics), 1),
        "layout": layout_gains.argmax() if layout_gains.max() > MIN_LAYOUT_GAIN else 0,
        "mirror": (mirror_gains > 0).any(),
        "value_range": np.array(value_range or (), float),
        "is_8_bit": not any(image.value_statistics or image.channels for image in statistics),
        "shrink_factor": np.median([image.shrink_factor for image in statistics] or [1]),
    } | _summarize_channels(statistics)


def _summarize_channels(statistics: Sequence[ImageStatistics]) -> dict[str, Any]:
    """Return the most common set of channels, and a range for each that a few very bright images do not widen."""
    counts = Counter(tuple(image.channels) for image in statistics)
    if not (names := max(counts, key=lambda names: (counts[names], len(names)), default=())):
        return {}
    values = [[item[1:] for item in image.channels.values()] for image in statistics if tuple(image.channels) == names]
    _, maxima, bulk_minima, bulk_maxima = np.moveaxis(np.array(values), 2, 0)
    black = np.quantile(bulk_minima, 0.1, axis=0)
    white = np.maximum(np.median(maxima, axis=0), np.quantile(bulk_maxima, 0.95, axis=0))
    white = np.where(white > black, white, np.maximum(maxima.max(axis=0), black + 1))
    return {"channels": np.array(names), "channel_ranges": np.stack([black, white], axis=1)}


def describe_shrinking(job: Job, summary: dict[str, Any]) -> str | None:
    """Return a note for the user if the median image is shrunk enough to lose small details."""
    factor = float(summary.get("shrink_factor", 1))
    if factor < MIN_REPORTED_SHRINK_FACTOR or job.image.tile_size:
        return None
    limits = [f"image.max_side = {job.image.max_side}"] if job.image.max_side else []
    if job.image.max_area:
        limits.append(f"image.max_area = {job.image.max_area}")
    if job.uses_network:
        limits.append(f"network.sides = {list(job.network.sides)}")
    return (
        f"images are shrunk by a factor of {factor:.1f}, which removes details smaller than about {factor:.0f} pixels; "
        f"if those distinguish the classes, increase {' and '.join(limits)}, or set image.tile_size"
    )


def scale_grid(job: Job, side: float) -> GridSettings:
    """Return the job's grid, shrunk by up to half for images whose longer `side` is under REFERENCE_SIDE."""
    factor = np.clip(round(4 * side / REFERENCE_SIDE) / 4, 0.5, 1) if job.adapt.scales else 1
    steps = tuple(max(1, round(step * factor)) for step in job.grid.steps)
    radii = tuple(2 * max(1, round(radius * factor / 2)) for radius in job.grid.radii)
    return job.grid.model_copy(update={"steps": steps, "radii": radii})


def apply_summary(job: Job, summary: dict[str, Any]) -> Job:
    """Return the job with its `adapt` keys resolved by the result of `summarize_sample`."""
    tile_size, has_channels = job.image.tile_size, "channels" in summary
    layout_index = NO_COORDINATES if tile_size else int(summary["layout"])  # A tile's origin is arbitrary.
    layout = {"descriptor": LAYOUTS[layout_index]} if job.adapt.layout else {}
    added_parts = {}
    if job.adapt.colour and has_channels:
        added_parts = read_channel_parts()
    elif job.adapt.colour and summary["has_colour"]:
        added_parts = {name: part.model_dump() for name, part in job.if_colour.items()}
    if job.adapt.companions:
        # The companions' fixed weights apply only when there is no other late part.
        overrides = layout | ({"weight": None} if added_parts or job.late else {})
        added_parts |= {name: merge_overrides(part.model_dump(), overrides) for name, part in job.companions.items()}
    resolved: dict[str, Any] = {
        "late": {name: part for name, part in added_parts.items() if name not in job.late},
        "grid": scale_grid(job, tile_size or float(summary["side"])).model_dump(),
    }
    if has_channels:
        resolved["image.channels"] = job.image.channels or summary["channels"].tolist()
        resolved["image.channel_ranges"] = job.image.channel_ranges or summary["channel_ranges"].tolist()
    elif summary["mirror"]:
        resolved["signatures.mirror"] = True
    if job.adapt.intensity and len(summary.get("value_range", ())):
        resolved |= {"image.value_range": summary["value_range"].tolist(), "image.clip": False}
    elif job.adapt.intensity and summary.get("is_8_bit"):
        resolved["image.clip"] = False  # A later 12-bit image then reaches the encoder at full range.
    return override_job(job, dict.fromkeys(("adapt", "if_colour", "companions")) | layout | resolved)


def resolve_external_descriptors(job: Job, pixels: Array) -> Job:
    """Return the job with the identity of its network or function, and each external descriptor's length."""
    overrides: dict[str, Any] = {}
    if job.uses_network:
        overrides["network.weights"] = load_network(job.network).weights
    if job.function.name:
        overrides["function"] = identify_function(job.function).model_dump()
    (features,) = extract_features(override_job(job, overrides), [pixels])
    for name, channel in job.all_channels.items():
        for kind in channel.descriptor.weights.keys() & EXTERNAL_DESCRIPTORS:
            length = features.get_external_descriptors(kind, channel.descriptor).values.shape[1]
            overrides[f"{get_channel_prefix(name)}descriptor.lengths.{kind}"] = length
    return override_job(job, overrides)


def get_channel_prefix(channel_name: str) -> str:
    """Return the prefix of the keys of a channel of `Job.all_channels`."""
    part, modality = channel_name.split(".")
    return ("" if part == "main" else f"late.{part}.") + ("" if modality == "main" else f"modalities.{modality}.")
