"""Create fsspec file systems. Each process takes credentials from its own environment and configuration."""

__lazy_modules__ = ["fsspec", "hopool.files.http"]

from functools import cache
from typing import Any

import fsspec

from hopool.errors import RequestError
from hopool.files.http import WebFileSystem
from hopool.files.s3 import S3_PROTOCOLS, build_s3_options

HTTP_PROTOCOLS = ("http", "https")


def get_filesystem_class(protocol: str) -> Any:
    try:
        return WebFileSystem if protocol in HTTP_PROTOCOLS else fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise RequestError(f"cannot open {protocol}:// URLs: {error}") from None


def split_url(protocol: str, remainder: str) -> tuple[str, str]:
    """Split the part of a URL after `://` into (authority, path).

    The authority is empty if the file system's paths include it, as the paths of S3 include the bucket.
    """
    strip_protocol = get_filesystem_class(protocol)._strip_protocol
    authority, slash, path = remainder.partition("/")
    if authority and authority not in strip_protocol(f"{protocol}://{authority}/"):
        return authority, slash + path
    return "", strip_protocol(f"{protocol}://{remainder}")


@cache
def get_path_prefix(protocol: str, authority: str) -> str:
    """Return the part of `authority` that starts the file system's paths, such as an Azure container."""
    return get_filesystem_class(protocol)._strip_protocol(f"{protocol}://{authority}/").rstrip("/") if authority else ""


def build_options(protocol: str, endpoint: str | None, profile: str | None, anonymous: bool) -> dict[str, Any]:
    options = build_s3_options(endpoint, profile, anonymous) if protocol in S3_PROTOCOLS else {}
    return options | {"use_listings_cache": False}  # A cached listing hides files that other processes write.


def get_filesystem(protocol: str, authority: str, endpoint: str | None, profile: str | None, anonymous: bool) -> Any:
    """Return the shared instance, or a new one if its class is one connection that cannot be shared, as for FTP."""
    create = _get_shared_filesystem if get_filesystem_class(protocol).cachable else _create_filesystem
    return create(protocol, authority, endpoint, profile, anonymous)


def _create_filesystem(
    protocol: str, authority: str, endpoint: str | None, profile: str | None, anonymous: bool
) -> Any:
    filesystem_class = get_filesystem_class(protocol)
    url_options = filesystem_class._get_kwargs_from_urls(f"{protocol}://{authority}/") if authority else {}
    return filesystem_class(**url_options, **build_options(protocol, endpoint, profile, anonymous))


_get_shared_filesystem = cache(_create_filesystem)
