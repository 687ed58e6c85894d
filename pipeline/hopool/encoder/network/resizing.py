"""Resize a batch of images of different sizes, with a number of kernel launches that is independent of its length.

An output row is a weighted sum of a few input rows, which is what `embedding_bag` computes. All images' rows are
stacked in one table, filtered, transposed and filtered again. The antialiasing filters match Pillow's.
"""

__lazy_modules__ = ["torch"]

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from hopool.encoder.network.batches import ImageBatch
from hopool.methods.numerics.arrays import Array


class Filter(NamedTuple):
    compute_weights: "Callable[[torch.Tensor], torch.Tensor]"  # from absolute distances
    radius: int


def _compute_cubic_weights(x: "torch.Tensor") -> "torch.Tensor":
    """Keys' cubic convolution kernel with a = -0.5."""
    x = x.clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


BILINEAR = Filter(lambda x: (1 - x).clamp(min=0), radius=1)
BICUBIC = Filter(_compute_cubic_weights, radius=2)


def resize_batch(batch: ImageBatch, sides: Sequence[int], device: "torch.device") -> "list[torch.Tensor]":
    """Return float32 RGB pixels from 0 to 1, (images, side, side, 3), for each of `sides`.

    Each image is resized bilinearly to its scaled shape, as decoding would do, and then bicubically to a square.
    """
    headers = batch.headers
    # Rows are read at the width of the widest image, so the last ones run past the end of the data.
    padding = 3 * 4 * int(headers["width"].max())
    data = torch.empty(len(batch.data) + padding, dtype=torch.uint8, device=device)
    data[:-padding].copy_(torch.from_numpy(batch.data), non_blocking=True)
    outputs = [torch.empty(len(batch), side, side, 3, device=device) for side in sides]
    formats = headers[["item_size", "channel_count"]]
    for pixel_format in np.unique(formats):
        indices = np.flatnonzero(formats == pixel_format)
        rows = _gather_rows(data, headers[indices])
        white = 255 if pixel_format["item_size"] == 1 else 1
        for side, output in zip(sides, outputs, strict=True):
            pixels = _resize_rows(rows, headers[indices], side).div_(white).clamp_(0, 1)
            output[_copy_to_device(indices, device)] = pixels.expand(-1, -1, -1, 3)
    return outputs


def _copy_to_device(values: Array, device: "torch.device") -> "torch.Tensor":
    return torch.from_numpy(values).to(device, non_blocking=True)


def _gather_rows(data: "torch.Tensor", headers: Array) -> "torch.Tensor":
    """Return (sum of heights, max width * channels). The values beyond an image's own width are arbitrary."""
    item_size, heights = int(headers["item_size"][0]), headers["height"]
    row_lengths = headers["width"] * headers["channel_count"]
    row_indices = np.arange(heights.sum()) - (heights.cumsum() - heights).repeat(heights)
    row_starts = (headers["start"] // item_size).repeat(heights) + row_indices * row_lengths.repeat(heights)
    values = data if item_size == 1 else data.view(torch.float32)
    return values.unfold(0, int(row_lengths.max()), 1)[_copy_to_device(row_starts, data.device)].float()


def _resize_rows(rows: "torch.Tensor", headers: Array, side: int) -> "torch.Tensor":
    """Return (images, side, side, channels) from the result of `_gather_rows`."""
    image_count, heights, max_width = len(headers), headers["height"], int(headers["width"].max())
    rows = _resize_axis(rows, heights.cumsum() - heights, heights, headers["scaled_height"], side)
    columns = rows.view(image_count, side, max_width, -1).transpose(1, 2).reshape(image_count * max_width, -1)
    starts = np.arange(image_count) * max_width
    columns = _resize_axis(columns, starts, headers["width"], headers["scaled_width"], side)
    return columns.view(image_count, side, side, -1).transpose(1, 2)


def _resize_axis(rows: "torch.Tensor", starts: Array, lengths: Array, scaled: Array, side: int) -> "torch.Tensor":
    if (lengths != scaled).any():
        rows = _filter_rows(rows, starts, lengths, scaled, BILINEAR)
        starts = np.arange(len(starts)) * scaled.max()
    return _filter_rows(rows, starts, scaled, np.full(len(starts), side), BICUBIC)


def _filter_rows(
    rows: "torch.Tensor", starts: Array, lengths: Array, new_lengths: Array, row_filter: Filter
) -> "torch.Tensor":
    """Resample `rows[starts[i]:][:lengths[i]]` to `new_lengths[i]` rows, padded to the maximum new length."""
    tap_count = ceil(2 * row_filter.radius * max((lengths / new_lengths).max(), 1))
    start, length, new_length = _copy_to_device(np.stack([starts, lengths, new_lengths]), rows.device)[..., None, None]
    scale = length / new_length
    filter_scale = scale.clamp(min=1)
    centres = (torch.arange(int(new_lengths.max()), device=rows.device)[:, None].minimum(new_length - 1) + 0.5) * scale
    first_taps = (centres - row_filter.radius * filter_scale + 0.5).long().clamp(min=0)
    taps = first_taps + torch.arange(tap_count, device=rows.device)  # (images, new length, tap_count)
    weights = row_filter.compute_weights((taps + 0.5 - centres).abs() / filter_scale) * (taps < length)
    weights /= weights.sum(dim=2, keepdim=True)
    indices = start + taps.minimum(length - 1)
    return torch.nn.functional.embedding_bag(
        indices.flatten(0, 1), rows, mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
