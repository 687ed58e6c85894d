"""A loaded network. Resizing, the forward pass, pooling and scoring all run on its device."""

__lazy_modules__ = ["hopool.encoder.network.cpu_kernels", "torch"]

import copy
import inspect
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from threadpoolctl import threadpool_info

from hopool.encoder.network.batches import ImageBatch, NetworkInput
from hopool.encoder.network.checkpoints import read_checkpoint
from hopool.encoder.network.cpu_kernels import FastCpuKernels
from hopool.encoder.network.layouts import (
    REFERENCE,
    Layout,
    NondeterministicOutputError,
    is_misread_by_shape,
    make_probe_images,
    probe_layouts,
)
from hopool.encoder.network.pooling import normalise_vectors, pool_descriptors
from hopool.encoder.network.requests import (
    NETWORK_KINDS,
    DescriptorRequest,
    NetworkOutputs,
    PoolingRequest,
    ProductRequest,
    Request,
)
from hopool.encoder.network.resizing import resize_batch
from hopool.errors import RequestError, RunError
from hopool.job.settings import NetworkSettings
from hopool.methods.descriptors.layout import compute_cell_centres, take_nearest_rows
from hopool.methods.numerics.arrays import Array

MIN_BFLOAT16_COSINE = 0.995  # the mean cosine between the probe image's tokens in bfloat16 and in float32
# Appended to the weights digest of a network that hopool 0.1 misread, so that its results are not reused.
REVISION_SUFFIX = "-r2"
GPU_BATCH_PIXELS = 128 * 224**2  # With fewer, a GPU waits for kernel launches.

type HiddenStates = list[torch.Tensor]  # one for each layer, each with a first axis of images


class Backbone:
    def __init__(self, settings: NetworkSettings) -> None:
        # PyTorch gets as many threads as BLAS has, which on a worker is one.
        torch.set_num_threads(min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"))
        checkpoint = read_checkpoint(settings.name)
        if settings.weights not in (None, checkpoint.digest, checkpoint.digest + REVISION_SUFFIX):
            raise RequestError(
                f"{settings.name} has the weights {checkpoint.digest}, but the model was trained with "
                f"{settings.weights}: name a copy of those with --set network.name=DIRECTORY, or train again"
            )
        self.settings = settings
        self.device = _get_current_device()
        self.is_accelerated = self.device.type != "cpu"
        self.dtype = torch.float32
        self.model = checkpoint.model.to(self.device).eval().requires_grad_(False)
        self.colour_matrix = torch.tensor(checkpoint.colour_matrix, device=self.device)
        self.colour_offset = torch.tensor(checkpoint.colour_offset, device=self.device)
        self.parameter_names = set(inspect.signature(self.model.forward).parameters)
        self.is_masked_autoencoder = False
        self.kernels: AbstractContextManager[Any] = nullcontext()
        self.batch_size = _choose_batch_size(settings, self.device)
        # Threads overlap their transfers, but launch kernels in turn so as not to contend for the GIL.
        self.launch_lock = threading.Lock() if self.is_accelerated else nullcontext()

        probe_states, self.layouts = zip(*map(self._probe_side, settings.sides), strict=True)
        is_input_misread = self.is_masked_autoencoder or not checkpoint.has_standard_preprocessing
        self.misread_layers = {
            (kind, index)
            for states, layouts in zip(probe_states, self.layouts, strict=True)
            for index, (state, layout) in enumerate(zip(states, layouts, strict=True))
            for kind in NETWORK_KINDS
            if layout and (is_input_misread or is_misread_by_shape(state, layout, kind))
        }
        self.weights = settings.weights or checkpoint.digest + (REVISION_SUFFIX if self.misread_layers else "")
        self._select_precision(probe_states[0])
        if not self.is_accelerated:
            self.kernels = FastCpuKernels(self.model)

    def compute_outputs(self, images: Sequence[NetworkInput], requests: Sequence[Request]) -> NetworkOutputs:
        return self.compute_batch_outputs(ImageBatch.from_images(images), requests)

    def compute_batch_outputs(self, batch: ImageBatch, requests: Sequence[Request]) -> NetworkOutputs:
        """Return an array with a row for each image, by request. Running out of memory halves `batch_size`."""
        chunks, start = [], 0
        while start < len(batch):
            chunk = batch[start : start + self.batch_size]
            try:
                chunks.append(self._compute_chunk(chunk, requests))
                start += len(chunk)
            except torch.OutOfMemoryError:
                if len(chunk) == 1:
                    raise RunError(
                        f"{self.device} has too little free memory for one image with network.sides = "
                        f"{list(self.settings.sides)}: lower them, or set CUDA_VISIBLE_DEVICES= to use the CPU"
                    ) from None
                self.batch_size = len(chunk) // 2
        if len(chunks) == 1:
            return chunks[0]
        return {request: np.concatenate([outputs[request] for outputs in chunks]) for request in requests}

    def _compute_chunk(self, batch: ImageBatch, requests: Sequence[Request]) -> NetworkOutputs:
        with self.launch_lock, torch.inference_mode():
            scales = [self._run_model(pixels) for pixels in resize_batch(batch, self.settings.sides, self.device)]
            outputs = {request: self._compute_output(scales, request) for request in dict.fromkeys(requests)}
            # A non-blocking copy goes to page-locked memory, and is many times as fast.
            outputs = {request: values.to("cpu", non_blocking=True) for request, values in outputs.items()}
        if self.is_accelerated:
            torch.accelerator.current_stream(self.device).synchronize()
        return {request: values.numpy() for request, values in outputs.items()}

    def _run_model(self, pixels: "torch.Tensor") -> HiddenStates:
        options: dict[str, Any] = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in self.parameter_names:
            options["interpolate_pos_encoding"] = True
        if self.is_masked_autoencoder:  # It sorts the patches by their noise, so increasing noise keeps their order.
            patch_count = (pixels.size(1) // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(float(patch_count), device=self.device).expand(len(pixels), -1)
        inputs = (pixels @ self.colour_matrix).add_(self.colour_offset).to(self.dtype).permute(0, 3, 1, 2)
        with self.kernels:
            output = self.model(pixel_values=inputs, **options)
        return [*output.hidden_states[:-1], output.last_hidden_state]

    def _compute_output(self, scales: list[HiddenStates], request: Request) -> "torch.Tensor":
        match request:
            case DescriptorRequest():
                values, positions = self._extract_descriptors(scales, request)
                return torch.cat([values, torch.tensor(positions, device=self.device).expand(len(values), -1, -1)], 2)
            case PoolingRequest():
                return pool_descriptors(self._extract_descriptors(scales, request.descriptors)[0], request.pooling)
            case ProductRequest():
                parts = [normalise_vectors(self._compute_output(scales, part)) for part in request.parts]
                bases = _load_basis(request, self.device).split([part.size(1) for part in parts], dim=1)
                products = [part @ basis.T for part, basis in zip(parts, bases, strict=True)]
                return torch.stack(products, dim=1) * len(parts) ** -0.5

    def _extract_descriptors(
        self, scales: list[HiddenStates], request: DescriptorRequest
    ) -> "tuple[torch.Tensor, Array]":
        """Return (images, n, length) and positions (n, 2). Layers are concatenated by column, and scales by row."""
        values, positions = [], []
        for states, layouts in zip(scales, self.layouts, strict=True):
            layers = [self._get_layer(states, layouts, index, request.kind) for index in request.layers]
            if request.kind == "embedding":
                side = 1
                columns = [_extract_embedding(state, layout) for state, layout in layers]
            else:
                side = layers[0][1].side
                columns = [_extract_patches(state, layout, side) for state, layout in layers]
            values.append(columns[0] if len(columns) == 1 else torch.cat(list(map(normalise_vectors, columns)), 2))
            positions.append(compute_cell_centres(side, side))
        return values[0] if len(values) == 1 else torch.cat(values, 1), np.concatenate(positions)

    def _get_layer(
        self, states: HiddenStates, layouts: list[Layout | None], index: int, kind: str
    ) -> "tuple[torch.Tensor, Layout]":
        name = self.settings.name
        if not -len(states) <= index < len(states):
            raise RequestError(f"descriptor.layers has {index}, but the network's layers are 0 to {len(states) - 1}")
        state, layout = states[index], layouts[index]
        if layout is None:
            raise RequestError(
                f"layer {index} of {name} has the shape {tuple(state.shape[1:])} and is not a grid of patches: "
                f"choose descriptor.layers from {[i for i, other in enumerate(layouts) if other]}, or another network"
            )
        if (kind, index % len(states)) in self.misread_layers and not self.weights.endswith(REVISION_SUFFIX):
            raise RequestError(
                f"this model was trained by a version of hopool that misread the input or layer {index} of {name}, "
                "so its scores cannot be reproduced: repeat the `hopool run` command to train it again"
            )
        # A transformer's earlier layers go through its final normalisation too, to be on the scale of its last.
        final_norm = getattr(self.model, "layernorm", None)
        is_earlier_sequence = state.ndim == 3 and state is not states[-1]
        if final_norm and is_earlier_sequence and getattr(final_norm, "normalized_shape", None) == state.shape[2:]:
            state = final_norm(state)
        return state, layout

    def _compute_probe_states(self, side: int, image_count: int | None = None) -> HiddenStates:
        batch = ImageBatch.from_images(make_probe_images()[:image_count])
        return self._run_model(*resize_batch(batch, [side], self.device))

    def _probe_side(self, side: int) -> tuple[HiddenStates, list[Layout | None]]:
        try:
            states, layouts = probe_layouts(self.model, partial(self._compute_probe_states, side))
            if not any(layouts):
                raise ValueError(f"its output has the shape {tuple(states[-1].shape[1:])} and is not a grid of patches")
        except Exception as error:  # Each architecture raises its own exception types.
            is_masking = isinstance(error, NondeterministicOutputError) and "noise" in self.parameter_names
            if is_masking and not self.is_masked_autoencoder:
                self.is_masked_autoencoder = True
                self.model.config.mask_ratio = 0.0
                return self._probe_side(side)
            raise RequestError(
                f"{self.settings.name} cannot describe images with network.sides = {list(self.settings.sides)}: {error}"
            ) from error
        return states, layouts

    def _select_precision(self, float32_states: HiddenStates) -> None:
        precision = self.settings.precision
        if precision == "float32" or (precision == "auto" and not _has_fast_bfloat16(self.device)):
            return
        float32_model = self.model
        self.model, self.dtype = copy.deepcopy(float32_model).to(torch.bfloat16), torch.bfloat16
        index, layout = [(index, layout) for index, layout in enumerate(self.layouts[0]) if layout][-1]
        expected = layout.get_patches(float32_states[index])[REFERENCE]
        (actual,) = layout.get_patches(self._compute_probe_states(self.settings.sides[0], image_count=1)[index])
        if precision == "auto" and not torch.cosine_similarity(actual.float(), expected).mean() > MIN_BFLOAT16_COSINE:
            self.model, self.dtype = float32_model, torch.float32


def _get_current_device() -> "torch.device":
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else torch.device("cpu")
    )


def _choose_batch_size(settings: NetworkSettings, device: "torch.device") -> int:
    if device.type != "cuda":
        return settings.batch
    return max(settings.batch, GPU_BATCH_PIXELS // sum(max(side, 224) ** 2 for side in settings.sides))


def _has_fast_bfloat16(device: "torch.device") -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(get_host_cpu_features().get("avx512bf16", False))


def _extract_embedding(state: "torch.Tensor", layout: Layout) -> "torch.Tensor":
    """Return (images, 1, length): the class token, or else the mean patch."""
    return state[:, :1].float() if layout.has_class_token else layout.get_patches(state).float().mean(1, keepdim=True)


def _extract_patches(state: "torch.Tensor", layout: Layout, side: int) -> "torch.Tensor":
    """Return (images, side * side, length): the nearest patch to each cell of a `side` x `side` grid."""
    patches = layout.get_patches(state).float()
    return patches if layout.side == side else patches[:, _find_nearest_cells(layout.side, side, state.device)]


@cache
def _find_nearest_cells(side: int, new_side: int, device: "torch.device") -> "torch.Tensor":
    centres, new_centres = compute_cell_centres(side, side), compute_cell_centres(new_side, new_side)
    return torch.tensor(take_nearest_rows(np.arange(side**2), centres, new_centres), device=device)


@lru_cache(1)
def _load_basis(request: ProductRequest, device: "torch.device") -> "torch.Tensor":
    return torch.tensor(request.read_basis(), dtype=torch.float32, device=device)
