"""Descriptors from a user's own function."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hopool.errors import RequestError
from hopool.job.settings import FunctionSettings
from hopool.methods.descriptors.layout import LocatedDescriptors, locate_descriptors
from hopool.methods.numerics.arrays import Array


def make_probe_image() -> Array:
    """Return a fixed (224, 224, 3) image with edges and texture. Stored models depend on its values."""
    y, x = np.mgrid[:224, :224] / 224
    waves = np.stack([np.sin(40 * x * y), np.cos(23 * x + 9 * y), np.sign(np.sin(17 * y) * np.sin(11 * x))], axis=2)
    return (0.5 + 0.35 * waves + 0.1 * np.sin(3000 * x * y)[..., None]).astype(np.float32)


def _import_function(name: str) -> Callable[[Array], Any]:
    if "" not in sys.path:  # An installed command, unlike `python`, does not search the working directory.
        sys.path.append("")
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise RequestError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise RequestError(f"{name} is not a function")
    return function


def _call_function(name: str, function: Callable[[Array], Any], pixels: Array) -> LocatedDescriptors:
    try:
        output = function(pixels.copy() if pixels.ndim == 3 else np.stack([pixels] * 3, axis=2))
        values, xy = output if isinstance(output, tuple) else (output, None)
        return locate_descriptors(values, None if xy is None else np.asarray(xy) / pixels.shape[1::-1])
    except Exception as error:
        raise RequestError(
            f"{name} failed on pixels of shape {pixels.shape}: {type(error).__name__}: {error}"
        ) from error


def _summarise_probe_output(name: str, function: Callable[[Array], Any]) -> tuple[float, ...]:
    values = _call_function(name, function, make_probe_image()).values.astype(float)
    sums = len(values), values.sum(), np.abs(values).sum(), np.abs(np.diff(values)).sum()
    return tuple(float(f"{total:.4g}") for total in sums)


def identify_function(settings: FunctionSettings) -> FunctionSettings:
    """Set `source` to the digest of the function's file, and `answer` to a summary of its output for the probe image.

    Both are in the encoder fingerprint, so no signature is reused after an edit. A random function has no `answer`.
    """
    name = str(settings.name)
    function = _import_function(name)
    file = getattr(inspect.getmodule(function), "__file__", None)
    source = hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()[:20]
    answer = _summarise_probe_output(name, function)
    is_deterministic = np.allclose(answer, _summarise_probe_output(name, function))
    return FunctionSettings(name=name, source=source, answer=answer if is_deterministic else None)


@lru_cache(4)
def _import_verified_function(settings: FunctionSettings) -> Callable[[Array], Any]:
    name, expected = str(settings.name), settings.answer
    function = _import_function(name)
    if expected and not np.allclose(
        _summarise_probe_output(name, function), expected, rtol=2e-3, atol=1e-4 * expected[2]
    ):
        raise RequestError(
            f"{name} no longer gives the descriptors that it gave in training: restore it, or train again"
        )
    return function


def call_descriptor_function(settings: FunctionSettings, pixels: Array) -> LocatedDescriptors:
    return _call_function(str(settings.name), _import_verified_function(settings), pixels)
