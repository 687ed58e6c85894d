"""The encoder, which maps an image's pixels to its signature."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np
from scipy import sparse

from hopool.encoder.channel import make_coder, prepare_descriptors
from hopool.encoder.features import ImageFeatures, extract_features, get_batch_size
from hopool.encoder.network.requests import get_pooling_request, list_signature_requests
from hopool.encoder.pooling import apply_pooling_operator, pool_codes
from hopool.job.fingerprints import compute_encoder_fingerprint, compute_fingerprint
from hopool.job.recipe import DescriptorSettings, Recipe
from hopool.job.settings import Job
from hopool.methods.descriptors.layout import (
    LocatedDescriptors,
    assign_angle_cells,
    assign_spatial_cells,
    take_nearest_rows,
)
from hopool.methods.descriptors.registry import compute_dominant_angles
from hopool.methods.numerics.arrays import Array, State
from hopool.methods.numerics.normalise import normalise_rows, normalise_vector
from hopool.methods.numerics.products import compute_residuals
from hopool.methods.pooling.occurrences import Factor

type Window = Callable[[Array], Array]  # maps positions (n, 2) to a mask (n,) of the patches to pool


@dataclass(frozen=True)
class PatchCodes:
    """One recipe's codes for an image, with a row for each patch."""

    codes: dict[str, Factor]  # by modality; for an aggregator, the prepared descriptors
    cells: sparse.csr_matrix | None  # membership of the pyramid cells that are pooled separately
    positions: Array


class Encoder:
    """Computes unprojected signatures. `parameters` holds each channel's arrays as `<part>.<modality>.<name>`."""

    def __init__(self, job: Job, parameters: State) -> None:
        self.job = job
        self.parameters = parameters
        self.states = {
            channel: {key.rpartition(".")[2]: parameters[key] for key in parameters if key.startswith(f"{channel}.")}
            for channel in job.all_channels
        }
        self._coders: dict[str, Any] = {}

    @cached_property
    def fingerprint(self) -> str:
        return compute_encoder_fingerprint(self.job, self.parameters)

    @cached_property
    def _cache_keys(self) -> dict[str, str]:
        """A key for each channel. Channels with equal keys have equal codes, even in different encoders."""
        return {
            name: compute_fingerprint("encoder", channel.descriptor, channel.coder, self.states[name])
            for name, channel in self.job.all_channels.items()
        }

    def _get_coder(self, channel_name: str) -> Callable[[Array], Any]:
        if channel_name not in self._coders:
            settings = self.job.all_channels[channel_name].coder
            self._coders[channel_name] = make_coder(settings, self.states[channel_name])
        return self._coders[channel_name]

    def __call__(self, pixels: Array) -> Array:
        return next(self.encode_images([pixels]))

    def encode_images(self, images: Iterable[Array]) -> Iterator[Array]:
        """Yield the signature of each image."""
        requests = list_signature_requests(self.job)
        for batch in batched(images, get_batch_size(self.job), strict=False):
            for features in extract_features(self.job, batch, requests):
                yield self.compute_signature(features)

    def compute_signature(self, features: ImageFeatures, window: Window | None = None) -> Array:
        """Return a unit vector whose parts have equal norms, or zeros if the image has no non-zero descriptor."""
        signature = np.empty(self.job.full_length, np.float32)
        part_norm = len(self.job.parts) ** -0.5
        start = 0
        for part, recipe in self.job.parts.items():
            values = self._pool_part(features, part, recipe, window)
            if self.job.signatures.mirror:
                mirrored = self._pool_part(features.mirrored, part, recipe, window and _mirror_window(window))
                values = normalise_vector(values) + normalise_vector(mirrored)
            normalise_vector(values, part_norm, out=signature[start : start + recipe.signature_length])
            start += recipe.signature_length
        return signature

    def _pool_part(self, features: ImageFeatures, part: str, recipe: Recipe, window: Window | None) -> Array:
        """Return one part's unnormalised signature."""
        if window is None and (request := get_pooling_request(recipe)) in features.network_outputs:
            return features.network_outputs[request]
        patches = self._encode_patches(features, part, recipe)
        if patches is None:
            return np.zeros(recipe.signature_length, np.float32)

        def pool_patches(mask: Array | None, length: int) -> Array:
            if mask is not None and not mask.any():
                return np.zeros(length, np.float32)
            codes = patches.codes if mask is None else {name: rows[mask] for name, rows in patches.codes.items()}
            if not recipe.aggregates:
                return pool_codes(recipe, codes)
            aggregate = partial(self._get_coder(f"{part}.main"), codes["main"])
            cache_key = self._cache_keys[f"{part}.main"], "sums"
            values = features.compute_once(cache_key, aggregate) if mask is None else aggregate()
            return apply_pooling_operator(values, recipe.pooling)

        window_mask = window(patches.positions) if window else None
        if patches.cells is None:
            return pool_patches(window_mask, recipe.signature_length)
        cell_masks = patches.cells.T.astype(bool).toarray()
        if window_mask is not None:
            cell_masks &= window_mask
        return np.concatenate([pool_patches(mask, recipe.signature_length // len(cell_masks)) for mask in cell_masks])

    def _encode_patches(self, features: ImageFeatures, part: str, recipe: Recipe) -> PatchCodes | None:
        """Return the codes of every modality at the main modality's positions, or None if all descriptors are zero."""
        descriptors = {name: features.get_descriptors(channel.descriptor) for name, channel in recipe.channels.items()}
        positions = descriptors["main"].positions
        # The first row is tested separately because it is rarely zero, which saves a pass over all rows.
        if not len(positions) or not any(raw.values[:1].any() or raw.values.any() for raw in descriptors.values()):
            return None
        codes = {}
        for modality, raw in descriptors.items():
            channel_name = f"{part}.{modality}"
            cache_key = self._cache_keys[channel_name], recipe.descriptor.kind
            encode_channel = partial(self._encode_channel, channel_name, raw, positions)
            x, raw_codes, codes[modality] = features.compute_once(cache_key, encode_channel)
            if modality == "main" and recipe.fusion.residual:
                words = self.states[channel_name]["words"]
                encode_residuals = partial(_encode_residuals, x, raw_codes, words, recipe.sizes["residual"])
                codes["residual"] = features.compute_once((cache_key, "residual"), encode_residuals)
        memberships = _assign_layout_cells(features, recipe, positions)
        separate_cells = [memberships.pop(name) for name in recipe.layout.pooled_separately]
        codes |= {name: normalise_rows(membership) for name, membership in memberships.items()}
        return PatchCodes(codes, sparse.hstack(separate_cells, format="csr") if separate_cells else None, positions)

    def _encode_channel(self, name: str, raw: LocatedDescriptors, positions: Array) -> tuple[Array, Any, Factor]:
        """Return the prepared descriptors, their unnormalised codes (None without a coder), and the factor to pool."""
        channel = self.job.all_channels[name]
        x = prepare_descriptors(take_nearest_rows(*raw, positions), positions, channel.descriptor, self.states[name])
        if channel.aggregates or channel.coder.kind == "none":
            return x, None, x
        codes = self._get_coder(name)(x)
        return x, codes, normalise_rows(codes)


def _mirror_window(window: Window) -> Window:
    return lambda positions: window(np.abs(positions - (1, 0)))


def _encode_residuals(x: Array, codes: sparse.csr_matrix, words: Array, width: int) -> Array:
    return normalise_rows(compute_residuals(x, codes, words, width))


def _assign_layout_cells(features: ImageFeatures, recipe: Recipe, positions: Array) -> dict[str, sparse.csr_matrix]:
    """Return each patch's membership of the spatial and angle cells that `recipe.layout` requests."""
    memberships = {}
    if recipe.layout.spatial:
        memberships["spatial"] = assign_spatial_cells(positions, recipe.layout.spatial)
    if recipe.layout.angles:
        sift = features.get_descriptors(DescriptorSettings(smoothing=recipe.descriptor.smoothing, root=False, floor=0))
        angles = compute_dominant_angles(take_nearest_rows(*sift, positions))
        memberships["angle"] = assign_angle_cells(angles, recipe.layout.angles)
    return memberships
