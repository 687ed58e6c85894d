"""Keep the credentials that a URL may contain out of logs, tasks and outputs."""

import re

from hopool.errors import RequestError

# Outside HTTP, `name@host` is no secret: it is an FTP user or an Azure container.
_USER_INFO = re.compile(r"^(https?://)[^/?#]*@|^(\w+://)[^/]*:[^/]*@", re.IGNORECASE)
_SECRET_NAME = (
    r"[\w.-]*(signature|sig|token|secret|password|passwd|credentials?|(api|access|auth)[_-]?key|hmac|jwt)_*"
    r"|key|auth|authorization|pwd"
)
_SECRET_PARAMETER = re.compile(rf"[?&#]({_SECRET_NAME})=", re.IGNORECASE)
# These parameters of S3, Google Cloud, CloudFront and Azure URLs change whenever a URL is signed again.
_SIGNING_NAME = r"x-(amz|goog)-[\w-]+|\w*access(key)?id|expires|policy|key-pair-id|s[eiprstv]|s(pr|rt|ip|dd)|sk\w+"
_REMOVED_PARAMETER = re.compile(rf"({_SECRET_NAME}|{_SIGNING_NAME})=", re.IGNORECASE)


def remove_url_credentials(url: str) -> str:
    """Return `url` without its password, tokens and signature. Text that is not a URL is returned unchanged.

    >>> remove_url_credentials("https://ann:pw@example.org/get?id=7&Expires=99&Signature=abc")
    'https://example.org/get?id=7'
    """
    if "://" not in url:
        return url
    if "@" in url:
        url = _USER_INFO.sub(r"\1\2", url)
    if not _SECRET_PARAMETER.search(url):
        return url
    address, *parameters = re.split(r"[?&#]", url)
    query = "&".join(parameter for parameter in parameters if not _REMOVED_PARAMETER.match(parameter))
    return f"{address}?{query}" if query else address


def reject_url_credentials(url: str) -> None:
    if remove_url_credentials(url) != url:
        raise RequestError(
            f"the URL of {remove_url_credentials(url)} contains credentials, which would reach logs and workers: "
            "set them in the environment or in fsspec's configuration"
        )
