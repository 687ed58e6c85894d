"""Find where the patches are in each hidden state of a network, from its response to probe images.

Shapes alone do not tell channels from rows, or patches from class, register, distillation and detection tokens. But the
extra tokens are learnt constants where they enter the sequence, and there a patch depends on its own pixels.
"""

__lazy_modules__ = ["torch"]

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch

from hopool.encoder.function import make_probe_image
from hopool.methods.numerics.arrays import Array

# The order of the probe images: the reference, a copy, another image, and the reference with a new top right quadrant.
REFERENCE, COPY, OTHER, QUADRANT = range(PROBE_COUNT := 4)
ROUNDING_ERROR = 1e-4  # relative to the largest change in a tensor
CLASS_TOKEN_PATTERN = re.compile(r"cls_|class_(token|embedding)")


class NondeterministicOutputError(ValueError):
    """The network gives different outputs for two copies of an image."""


@dataclass(frozen=True)
class Layout:
    """Where the `side` x `side` patches are in a feature map or a token sequence."""

    side: int
    is_channels_last: bool = False  # for a feature map
    first_patch_index: int = 0  # for a sequence
    has_class_token: bool = False  # at index 0 of a sequence

    def get_patches(self, state: "torch.Tensor") -> "torch.Tensor":
        """Return (images, side * side, length), in row-major order."""
        if state.ndim == 3:
            return state[:, self.first_patch_index :][:, : self.side**2]
        return state.flatten(1, 2) if self.is_channels_last else state.flatten(2).mT


class TokenResponse(NamedTuple):
    """Which tokens of an intermediate sequence differ from those of the reference image."""

    to_other: Array
    to_quadrant: Array


def make_probe_images() -> list[Array]:
    reference = make_probe_image()
    other, quadrant, middle = 1 - reference[::-1], reference.copy(), len(reference) // 2
    quadrant[:middle, middle:] = other[:middle, middle:]
    return [reference, reference, other, quadrant]


def probe_layouts(
    model: Any, compute_probe_states: "Callable[[], list[torch.Tensor]]"
) -> "tuple[list[torch.Tensor], list[Layout | None]]":
    """Return the hidden states of the probe images, and the layout of each, or None where it has no patch grid."""
    responses: list[TokenResponse] = []

    def record_responses(_: Any, values: Any) -> None:
        sequences = [value for value in values if isinstance(value, torch.Tensor) and value.ndim == 3]
        for sequence in sequences:
            if len(sequence) == PROBE_COUNT and sequence.is_floating_point():
                responses.append(TokenResponse(*(_find_changed_tokens(sequence, image) for image in (OTHER, QUADRANT))))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(record_responses))
        states = compute_probe_states()
    record_responses(model, states)
    if not all(state.isfinite().all() for state in states):
        raise ValueError("its output has NaN or infinite values")
    if (states[-1][COPY] - states[-1][REFERENCE]).norm() > 10 * ROUNDING_ERROR * states[-1][REFERENCE].norm():
        raise NondeterministicOutputError("its output for one image is random")
    has_class_token = any(CLASS_TOKEN_PATTERN.search(name) for name, _ in model.named_parameters())
    layouts: list[Layout | None] = []
    for state in states:
        if state.ndim == 3:
            layout = _find_sequence_layout(state.size(1), responses, has_class_token)
            previous = layouts[-1] if layouts else None
            # One token that follows a large grid summarises the image, and is not a patch.
            layouts.append(None if state.size(1) == 1 and previous and previous.side > 2 else layout)
        else:
            layouts.append(_find_map_layout(state) if state.ndim == 4 else None)
    return states, layouts


def _find_changed_tokens(sequence: "torch.Tensor", image_index: int) -> Array:
    changes = (sequence[image_index] - sequence[REFERENCE]).norm(dim=1)
    return np.asarray((changes > ROUNDING_ERROR * changes.max()).cpu().numpy())


def _get_quadrant(grid: Any) -> Any:
    """Return the cells of a square grid that lie inside the top right quadrant."""
    return grid[: len(grid) // 2, (len(grid) + 1) // 2 :]


def _find_map_layout(state: "torch.Tensor") -> Layout | None:
    _, first, middle, last = state.shape
    if first == middle == last:  # Only the response to the quadrant tells the spatial axes from the channels.
        changes = (state[QUADRANT] - state[REFERENCE]).abs()
        is_channels_last = _get_quadrant(changes.sum(dim=2)).sum() > _get_quadrant(changes.sum(dim=0)).sum()
        return Layout(middle, is_channels_last=bool(is_channels_last))
    return Layout(middle, is_channels_last=first == middle) if middle in (first, last) else None


def _find_sequence_layout(token_count: int, responses: list[TokenResponse], has_class_token: bool) -> Layout | None:
    responses = [response for response in responses if len(response.to_other) == token_count]
    responses = [response for response in responses if response.to_other.any()]
    if not responses:
        return None
    # Failing other evidence, the tokens are all patches, or patches after a class token that was added earlier.
    start, stop, earliest = int(has_class_token and not _is_square(token_count)), token_count, responses[0]
    for response in responses:
        indices = np.flatnonzero(response.to_other)
        if len(indices) < token_count and len(indices) == np.ptp(indices) + 1 and _is_square(len(indices)):
            start, stop, earliest = int(indices[0]), int(indices[-1]) + 1, response
            break
    if not _is_square(stop - start):
        return None
    side = isqrt(stop - start)
    is_outside_quadrant = (earliest.to_other & ~earliest.to_quadrant)[start:stop].reshape(side, side)
    if _get_quadrant(is_outside_quadrant).any():  # The patches are not in row-major order.
        return None
    return Layout(side, first_patch_index=start, has_class_token=has_class_token and start > 0)


def _is_square(count: int) -> bool:
    return isqrt(count) ** 2 == count


def is_misread_by_shape(state: "torch.Tensor", layout: Layout, kind: str) -> bool:
    """Return whether hopool 0.1, which inferred layouts from shapes, took wrong descriptors of `kind` from `state`."""
    if state.ndim == 4:
        return layout.is_channels_last
    extra_count = state.size(1) - isqrt(state.size(1)) ** 2  # It took these for a class token and registers.
    if kind == "embedding" and (layout.has_class_token or extra_count):
        return not (layout.has_class_token and extra_count)
    return (layout.first_patch_index, layout.side**2) != (extra_count, state.size(1) - extra_count)
