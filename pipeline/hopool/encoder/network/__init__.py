"""Tokens or feature maps of a pretrained network, as local descriptors.

Only this package imports PyTorch, and only once a network is loaded.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol

from hopool.encoder.network.batches import NetworkInput
from hopool.encoder.network.client import SOCKET_VARIABLE, NetworkClient
from hopool.encoder.network.requests import NetworkOutputs, Request
from hopool.errors import RequestError
from hopool.job.settings import NetworkSettings


class Network(Protocol):
    weights: str  # The value of `network.weights` that identifies this network.
    batch_size: int
    is_accelerated: bool  # Whether it runs elsewhere than on the calling thread's core.

    def compute_outputs(self, images: Sequence[NetworkInput], requests: Sequence[Request]) -> NetworkOutputs:
        """Return an array with a row for each image, by request."""


_cached_networks: dict[NetworkSettings, Network] = {}
_cache_lock = threading.Lock()


def check_torch_installed() -> None:
    if not all(map(find_spec, ("torch", "transformers", "timm"))):
        raise RequestError("pretrained networks need PyTorch: pip install 'hopool[pretrained]'")


def load_network(settings: NetworkSettings) -> Network:
    """Load a network, once in each process. If `settings.weights` is unset it is reloaded: its files may be new."""
    with _cache_lock:
        if settings in _cached_networks:
            return _cached_networks[settings]
        check_torch_installed()
        _cached_networks.clear()
        network = _create_network(settings)
        _cached_networks[settings.model_copy(update={"weights": network.weights})] = network
        return network


def _create_network(settings: NetworkSettings) -> Network:
    if socket_path := os.environ.get(SOCKET_VARIABLE):
        with suppress(ConnectionError):  # The device workers exit if PyTorch can use no GPU.
            return NetworkClient(settings, socket_path)
    # Python 3.12 has no lazy imports, and a process that runs no network must not import PyTorch.
    backbone: Network = import_module("hopool.encoder.network.backbone").Backbone(settings)
    return backbone
