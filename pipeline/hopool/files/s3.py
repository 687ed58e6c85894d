"""Options for s3fs, and an existence check for credentials that are limited to a prefix."""

__lazy_modules__ = ["botocore.session", "fsspec.config"]

import os
from contextlib import suppress
from typing import Any

import botocore.session
import fsspec.config

S3_PROTOCOLS = ("s3", "s3a")
MAX_CONNECTIONS = 64
MAX_ATTEMPTS = 7


def build_s3_options(endpoint: str | None, profile: str | None, anonymous: bool) -> dict[str, Any]:
    """Return keyword arguments for s3fs.

    The order of precedence is: the arguments, fsspec's configuration, botocore's configuration, hopool's defaults.
    """
    configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
    defaults = _get_client_defaults(profile or configured.get("profile"))
    options = {
        "max_concurrency": configured.get("max_concurrency", 1),  # Above 1, a HEAD request precedes every GET.
        "config_kwargs": defaults | configured.get("config_kwargs", {}),
    }
    if endpoint:
        client_options = {
            key: value for key, value in configured.get("client_kwargs", {}).items() if key != "endpoint_url"
        }
        options |= {"endpoint_url": endpoint, "client_kwargs": client_options}
    if profile:
        options |= {"profile": profile, "anon": False, "key": None, "secret": None, "token": None}
    if anonymous:
        options["anon"] = True
    return options


def _get_client_defaults(profile: str | None) -> dict[str, Any]:
    """Return hopool's defaults for the options that neither the environment nor the AWS profile sets."""
    profile_config = botocore.session.Session(profile=profile).get_scoped_config()

    def is_unset(name: str) -> bool:
        return name not in profile_config and f"AWS_{name.upper()}" not in os.environ

    defaults: dict[str, Any] = {"max_pool_connections": MAX_CONNECTIONS}
    if is_unset("max_attempts"):
        defaults["retries"] = {"total_max_attempts": MAX_ATTEMPTS}
    # hopool's files have checksums of their own, so hashing each body twice more would only cost time.
    for name in filter(is_unset, ("request_checksum_calculation", "response_checksum_validation")):
        defaults[name] = "when_required"
    if "payload_signing_enabled" not in profile_config.get("s3", {}):
        defaults["s3"] = {"payload_signing_enabled": False}
    return defaults


def is_missing_key(filesystem: Any, path: str) -> bool:
    """Return whether a listing shows that there is no object at `path`.

    Under a policy for `PREFIX/*`, S3 answers 403 for `PREFIX` itself, and may do so for any missing key below it.
    """
    bucket, _, key = path.partition("/")
    for prefix in (key, f"{key}/"):
        with suppress(PermissionError):
            response = filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            return all(entry["Key"] != key for entry in response.get("Contents", ()))
    return False
