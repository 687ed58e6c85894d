"""Read a network and its preprocessing from a model hub or a directory. No code or pickle in its files is run."""

__lazy_modules__ = ["torch", "transformers"]

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array

# Black and the primaries determine an affine map. The other colours verify it.
PROBE_COLOURS = np.array(
    [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (40, 110, 190), (128, 128, 128)], np.uint8
)
PROBE_SIDE = 64


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    digest: str  # of the weights
    colour_matrix: Array  # (3, channels); the network's input is `rgb @ colour_matrix + colour_offset`
    colour_offset: Array
    has_standard_preprocessing: bool  # Whether that map is `(rgb - mean) / std`, as hopool 0.1 assumed.


def read_checkpoint(name: str) -> Checkpoint:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        colours = np.stack([_preprocess_colour(processor, colour) for colour in PROBE_COLOURS])
    except Exception as error:  # Each architecture and storage raises its own exception types.
        reason = str(error).strip().partition("\n")[0]
        raise RequestError(f"cannot load network.name = {name}: {reason}") from error
    model = getattr(model, "vision_model", model)
    # Missing weights are initialised at random, which is harmless only for the unused pooler.
    if required_keys := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise RequestError(f"the files of network.name = {name} lack weights such as {required_keys[0]}")
    matrix, offset = colours[1:4] - colours[0], colours[0]
    tolerance = np.abs(matrix).max() / 100
    if not (tolerance > 0 and np.allclose(colours, PROBE_COLOURS / 255 @ matrix + offset, rtol=0, atol=tolerance)):
        raise RequestError(
            f"the image processor of network.name = {name} is not an affine function of each pixel's colour, "
            "so hopool cannot reproduce it: choose another network"
        )
    digest = _compute_weights_digest(model, set(report["missing_keys"]))
    return Checkpoint(model, digest, matrix, offset, _is_standard_preprocessing(processor, colours))


def _preprocess_colour(processor: Any, colour: Array) -> Array:
    """Return the (channels,) values that the network's own processor gives the centre of a uniform image."""
    image = Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), tuple(colour.tolist()))
    (pixels,) = processor(images=image, return_tensors="pt")["pixel_values"]
    _, height, width = pixels.shape
    return np.asarray(pixels[:, height // 2, width // 2].float().numpy())


def _is_standard_preprocessing(processor: Any, colours: Array) -> bool:
    config = getattr(processor, "data_config", None) or {}
    mean = config.get("mean", getattr(processor, "image_mean", None))
    std = config.get("std", getattr(processor, "image_std", None))
    if mean is None or std is None or colours.shape != PROBE_COLOURS.shape:
        return False
    return np.allclose(colours, (PROBE_COLOURS / 255 - mean) / std, atol=1e-4)


def _compute_weights_digest(model: Any, missing_keys: set[str]) -> str:
    digest = hashlib.sha256()
    for key, values in model.state_dict().items():
        if key not in missing_keys:
            digest.update(values.contiguous().numpy())
    return digest.hexdigest()[:20]
