"""What a caller can request from a network. Only the requested arrays leave its device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hopool.job.recipe import PoolingSettings, Recipe
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array

NETWORK_KINDS = frozenset({"network", "embedding"})
MIN_SPECTRAL_FLOOR = 1e-4  # With a lower floor, a float32 Cholesky factorisation is inaccurate.


@dataclass(frozen=True)
class DescriptorRequest:
    """For each image, (n, length + 2): descriptors, each followed by its position."""

    kind: str
    layers: tuple[int, ...]


@dataclass(frozen=True)
class PoolingRequest:
    """For each image, (signature_length,): its unit-length descriptors, pooled with no coder."""

    descriptors: DescriptorRequest
    pooling: PoolingSettings


@dataclass(frozen=True)
class ProductRequest:
    """For each image, (parts, basis rows): the products of its signature's parts with a linear model's basis."""

    parts: tuple[PoolingRequest, ...]
    model_fingerprint: str
    read_basis: Callable[[], Array] = field(compare=False)  # Called once for each model, by the device's process.


type Request = DescriptorRequest | PoolingRequest | ProductRequest
type NetworkOutputs = dict[Request, Array]


def get_pooling_request(recipe: Recipe) -> PoolingRequest | None:
    """Return the request that computes `recipe` on the device, or None if it needs the NumPy methods."""
    descriptor, pooling = recipe.descriptor, recipe.pooling
    has_plain_descriptors = (
        descriptor.kind in NETWORK_KINDS
        and descriptor.unit
        and not (descriptor.fuse or descriptor.pca or descriptor.coordinates)
        and not (recipe.modalities or recipe.layout.spatial or recipe.layout.angles)
    )
    has_supported_pooling = (
        recipe.coder.kind == "none"
        and pooling.order <= 2
        and pooling.operator in ("average", "gamma")
        and pooling.spectral in ("none", "saturation")
        and pooling.spectral_floor >= MIN_SPECTRAL_FLOOR
    )
    if has_plain_descriptors and has_supported_pooling:
        return PoolingRequest(DescriptorRequest(descriptor.kind, descriptor.layers), pooling)
    return None


def list_descriptor_requests(recipes: Iterable[Recipe]) -> list[Request]:
    """Return a request for every network descriptor that `recipes` use."""
    descriptors = [channel.descriptor for recipe in recipes for channel in recipe.channels.values()]
    return [
        DescriptorRequest(kind, descriptor.layers)
        for descriptor in descriptors
        for kind in descriptor.weights
        if kind in NETWORK_KINDS
    ]


def list_signature_requests(job: Job) -> list[Request]:
    """Return the smallest outputs from which the job's signature can be computed."""
    requests: list[Request] = []
    for recipe in job.parts.values():
        pooling_request = get_pooling_request(recipe)
        requests += [pooling_request] if pooling_request else list_descriptor_requests([recipe])
    return requests
