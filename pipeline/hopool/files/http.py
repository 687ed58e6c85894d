"""An fsspec file system for web servers.

fsspec's own class reports every failed HEAD request as a missing file, lists files without sizes, returns the
complete file if the server ignores `Range`, and writes URLs, with any credentials, into error messages.
"""

import asyncio
import html
import io
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urldefrag, urljoin

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem
from fsspec.spec import AbstractBufferedFile

RETRY_DELAYS = (0.2, 1.0, 4.0)  # seconds
SOCKET_TIMEOUT = 60  # seconds
MAX_CONCURRENT_REQUESTS = 32
MAX_RESPONSE_BYTES = 2**31
VERSION_HEADERS = ("ETag", "Last-Modified")
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)
_ENCODED_URL = re.compile(r"([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.ASCII)


class StatusError(OSError):
    """The server answered with an error status other than 404 or 410."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP status {status}")
        self.status = status


class WebFileSystem(HTTPFileSystem):
    """Paths are percent-encoded URLs. An HTML page is a directory, and its links are the entries."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        timeout = aiohttp.ClientTimeout(sock_connect=SOCKET_TIMEOUT, sock_read=SOCKET_TIMEOUT)
        self.client_kwargs: dict[str, Any] = {"timeout": timeout} | self.client_kwargs
        self.batch_size: int = self.batch_size or MAX_CONCURRENT_REQUESTS
        self._semaphore = asyncio.Semaphore(self.batch_size)

    def encode_url(self, url: str) -> yarl.URL:
        """Send a valid URL verbatim, since normalising it can invalidate its signature."""
        return yarl.URL(url, encoded=self.encoded or bool(_ENCODED_URL.fullmatch(url)))

    async def _request[T](
        self, method: str, url: str, consume: Callable[[aiohttp.ClientResponse], Awaitable[T]], **headers: str
    ) -> T:
        """Return `consume(response)`. Retry after a connection error, a timeout, or status 408, 429 or 5xx."""
        session = await self.set_session()
        headers = self.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"} | headers
        options = self.kwargs | {"headers": headers}
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                async with self._semaphore, session.request(method, self.encode_url(url), **options) as response:
                    if response.ok:
                        return await consume(response)
                if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                    raise FileNotFoundError(f"HTTP status {response.status}")
                error: OSError = StatusError(response.status)
                if response.status < 500 and response.status not in (408, 429):
                    raise error
            except (aiohttp.ClientError, TimeoutError) as cause:
                # The message of `cause` may contain the URL.
                error = ConnectionError(getattr(cause, "strerror", None) or type(cause).__name__)
            if (delay := next(delays, None)) is None:
                raise error
            await asyncio.sleep(delay)

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        if end is not None and end == (start or 0):
            return b""
        headers = {} if start is None and end is None else {"Range": await self._process_limits(url, start, end)}
        return await self._request("GET", url, partial(_read_body, start=start or 0, end=end), **headers)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        try:
            return await self._request("HEAD", url, partial(_describe_response, url))
        except StatusError as error:
            if error.status not in (400, 401, 403, 405, 501):
                raise
        # A signed URL is valid for GET only, and some servers do not implement HEAD.
        return await self._request("GET", url, partial(_describe_response, url))

    async def _ls_real(self, url: str, detail: bool = True, **_: Any) -> list[Any]:
        directory = url.rstrip("/")
        urls = [f"{directory}/{name}" for name in await self._request("GET", f"{directory}/", _read_entry_names)]
        return await asyncio.gather(*map(self._describe_entry, urls)) if detail else urls

    async def _describe_entry(self, url: str) -> dict[str, Any]:
        if url.endswith("/"):
            return {"name": url, "type": "directory", "size": 0}
        try:
            info = await self._info(url)
        except FileNotFoundError:  # Reading it reports the broken link.
            return {"name": url, "type": "file", "size": 0}
        is_page = info["type"] == "directory" and not info["url"].endswith("/") and "." in url.rpartition("/")[2]
        return info | {"type": "file"} if is_page else info

    async def _find(self, url: str, **_: Any) -> dict[str, dict[str, Any]]:
        """Unlike fsspec's `find`, raise if a subdirectory cannot be listed."""
        files: dict[str, dict[str, Any]] = {}
        for info in await self._ls_real(url):
            files |= await self._find(info["name"]) if info["type"] == "directory" else {info["name"]: info}
        return files

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **_: Any) -> Any:
        if size := self.info(path)["size"]:
            return AbstractBufferedFile(self, path, mode, block_size or self.block_size, size=size)
        return io.BytesIO(self.cat_file(path))


async def _describe_response(url: str, response: aiohttp.ClientResponse) -> dict[str, Any]:
    version: dict[str, Any] = {name: response.headers[name] for name in VERSION_HEADERS if name in response.headers}
    is_directory = response.content_type == "text/html"
    info = {"name": url, "url": str(response.url), "type": "directory" if is_directory else "file"}
    # Without a validator nothing shows that the file is unchanged, so each version differs from the last.
    return info | {"size": response.content_length or 0} | (version or {"updated": time.time_ns()})


async def _read_body(response: aiohttp.ClientResponse, start: int = 0, end: int | None = None) -> bytes:
    """Return bytes `start` to `end` of the file, whether or not the server applied the Range header."""
    position = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    chunks = []
    async for chunk in response.content.iter_any():
        chunks.append(chunk[max(0, start - position) : None if end is None else end - position])
        position += len(chunk)
        if end is not None and position >= end:
            break
        if position - start > MAX_RESPONSE_BYTES:
            raise OSError(f"the response exceeds {MAX_RESPONSE_BYTES:,} bytes")
    return b"".join(chunks)


async def _read_entry_names(response: aiohttp.ClientResponse) -> list[str]:
    """Return the links that lead directly into this directory, relative to it. Subdirectories end in a slash."""
    if response.content_type != "text/html":
        return []
    directory = str(response.url)
    links = ("".join(groups) for groups in _LINK.findall(await response.text(errors="replace")))
    urls = (str(yarl.URL(urldefrag(urljoin(directory, html.unescape(link))).url)) for link in links)
    names = {url.removeprefix(directory) for url in urls if url.startswith(directory)}
    return sorted(name for name in names if re.fullmatch(r"[^/?]+/?", name))
