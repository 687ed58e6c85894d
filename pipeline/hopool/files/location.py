"""The address of a file or directory, and every operation on it."""

__lazy_modules__ = ["tempfile", "zarr.storage"]

import io
import json
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np
import zarr.storage

from hopool.errors import RequestError, RunError
from hopool.files.filesystems import HTTP_PROTOCOLS, build_options, get_filesystem, get_path_prefix, split_url
from hopool.files.s3 import S3_PROTOCOLS, is_missing_key
from hopool.files.threads import map_in_threads
from hopool.files.urls import reject_url_credentials, remove_url_credentials

PARTIAL_SUFFIX = ".partial"
READ_AHEAD_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Location:
    """A file or directory. It holds no credentials: each process takes those from its own environment."""

    path: str  # for HTTP, the complete percent-encoded URL
    protocol: str = "file"
    endpoint: str | None = None
    profile: str | None = None
    anonymous: bool = False
    authority: str = ""  # the host or account, if the file system takes it from the URL

    @classmethod
    def parse(cls, url: str | os.PathLike[str], **access: Any) -> Self:
        """Parse a local path or an fsspec URL. `access` may set `endpoint`, `profile` and `anonymous`."""
        url = os.fspath(url)
        if not url:
            raise RequestError("a path is empty")
        reject_url_credentials(url)
        if "://" in url and not url.startswith("file://"):
            return cls(url, **access).resolve_url(url.rstrip("/") if "?" not in url else url)
        return cls(Path(url.removeprefix("file://")).expanduser().resolve().as_posix(), **access)

    def resolve_url(self, url: str) -> Self:
        """Return the location of `url`, with this location's access settings. It keeps any credentials in `url`."""
        protocol, _, remainder = url.partition("://")
        authority, path = split_url(protocol.lower(), remainder)
        return replace(self, path=path, protocol=protocol.lower(), authority=authority)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        is_url = self.path.lower().startswith(f"{self.protocol}://")
        return remove_url_credentials(self.path if is_url else f"{self.protocol}://{self.authority}{self.path}")

    def __truediv__(self, name: str) -> Self:
        if not name:
            return self
        return replace(self, path=f"{self.path.rstrip('/')}/{quote(name) if self.is_http else name}")

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_http(self) -> bool:
        return self.protocol in HTTP_PROTOCOLS

    @property
    def name(self) -> str:
        return self._decode_path(self._path_without_query.rpartition("/")[2])

    @property
    def parent(self) -> Self:
        return replace(self, path=self._path_without_query.rpartition("/")[0] or "/")

    @property
    def fs(self) -> Any:
        return get_filesystem(self.protocol, self.authority, self.endpoint, self.profile, self.anonymous)

    @property
    def fs_path(self) -> str:
        """The path in the form that `fs` expects."""
        return get_path_prefix(self.protocol, self.authority) + self.path or "/"

    @property
    def _path_without_query(self) -> str:
        return self.path.partition("?")[0] if self.is_http else self.path

    def _decode_path(self, relative_path: str) -> str:
        return unquote(relative_path, errors="surrogateescape") if self.is_http else relative_path

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Raise `RunError` for any error in the block. Storage libraries raise many types besides `OSError`."""
        try:
            yield
        except (RequestError, RunError):
            raise
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            raise RunError(f"cannot {action} {self}: {cause or type(error).__name__}") from error

    @contextmanager
    def _ignore_missing(self, action: str) -> Iterator[None]:
        """Like `translate_errors`, but suppress the errors which mean that there is no such file or directory."""
        with self.translate_errors(action), suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            try:
                yield
            except PermissionError:
                if not (self.protocol in S3_PROTOCOLS and is_missing_key(self.fs, self.path)):
                    raise

    def _get_uncached_fs(self) -> Any:
        filesystem = self.fs
        if isinstance(filesystem.dircache, dict):  # It ignores `use_listings_cache`, as Hugging Face's does.
            filesystem.dircache.clear()
        return filesystem

    def open_binary(self) -> Any:
        """Return a seekable file for reading. Use it inside `translate_errors`."""
        if self.is_local:
            return Path(self.path).open("rb")
        return self.fs.open(self.fs_path, "rb", block_size=READ_AHEAD_BYTES)

    def open_zarr_store(self) -> Any:
        if self.is_local:
            return zarr.storage.LocalStore(self.path, read_only=True)
        options = build_options(self.protocol, self.endpoint, self.profile, self.anonymous)
        return zarr.storage.FsspecStore.from_url(str(self), options, read_only=True)

    @contextmanager
    def open_local_copy(self) -> Iterator[Any]:
        """Yield a local file for reading. A remote file is downloaded to a temporary directory first."""
        if self.is_local:
            with self.open_binary() as file:
                yield file
            return
        with self.open_binary() as file, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, READ_AHEAD_BYTES)
            copy.seek(0)
            yield copy

    def read_bytes(self) -> bytes | None:
        """Return the file's content, or None if there is no such file."""
        with self._ignore_missing("read"):
            return Path(self.path).read_bytes() if self.is_local else self.fs.cat_file(self.fs_path)
        return None

    def read_ranges(self, names: Sequence[str], starts: Sequence[Any], ends: Sequence[Any]) -> list[bytes | Exception]:
        """Read byte ranges of files in this directory; "" names this file. Errors are returned, not raised."""
        return self.read_paths([(self / name).fs_path for name in names], starts, ends)

    def read_paths(self, paths: Sequence[str], starts: Sequence[Any], ends: Sequence[Any]) -> list[bytes | Exception]:
        """Like `read_ranges`, for the `fs_path` of any files on this location's file system."""
        with self.translate_errors("read"):
            filesystem = self.fs
            if self.protocol != "hf":
                return filesystem.cat_ranges(list(paths), list(starts), list(ends), on_error="return")
            # This file system is synchronous, but thread-safe.
            return map_in_threads(
                lambda index: filesystem.cat_ranges([paths[index]], [starts[index]], [ends[index]])[0],
                range(len(paths)),
            )

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        """Return `read_bytes()` of each named file in this directory."""
        return map_in_threads(Location.read_bytes, [self / name for name in names])

    def write_bytes(self, content: bytes) -> None:
        if self.is_local:
            with self.open_atomic() as file:
                file.write(content)
        else:
            with self.translate_errors("write"):
                self.fs.pipe_file(self.fs_path, content)

    @contextmanager
    def open_atomic(self) -> Iterator[Any]:
        """Yield a binary file that replaces this one if the block raises no exception."""
        with self.translate_errors("write"):
            if not self.is_local:
                with tempfile.NamedTemporaryFile() as spool:
                    yield spool.file
                    spool.flush()
                    self.fs.put_file(spool.name, self.fs_path)
                return
            partial = Path(f"{self.path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
            partial.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    yield file
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    def remove_file(self) -> None:
        with self.translate_errors("delete"), suppress(FileNotFoundError):
            self.fs.rm_file(self.fs_path)

    def remove_tree(self) -> int:
        """Delete every file below this directory, and return their total size in bytes."""
        files = self.list_tree()
        map_in_threads(lambda name: (self / name).remove_file(), list(files))
        if self.is_local:
            shutil.rmtree(self.path, ignore_errors=True)
        return sum(info["size"] for info in files.values())

    def get_version(self, refresh: bool = True) -> str | None:
        """Return text that changes whenever the file does, or None if this is not a file.

        With `refresh=False`, a file system may answer from the listings that it cached since the last refresh.
        """
        with self._ignore_missing("access"):
            info = (self._get_uncached_fs() if refresh else self.fs).info(self.fs_path)
            return format_file_version(info) if info["type"] == "file" else None
        return None

    def list_children(self) -> list[str]:
        """Return the names of the files and directories directly inside this directory."""
        with self._ignore_missing("list"):
            paths = (path.rstrip("/") for path in self._get_uncached_fs().ls(self.fs_path, detail=False))
            return [self._decode_path(path.rpartition("/")[2]) for path in paths if path != self.fs_path]
        return []

    def has_files(self) -> bool:
        """Return whether there is a file at any depth below this directory. The listing stops at the first."""
        with self._ignore_missing("list"):
            return any(name for _, _, names in self.fs.walk(self.fs_path, on_error="raise") for name in names)
        return False

    def list_tree(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's `info` of every file below this directory, by relative path."""
        with self._ignore_missing("list"):
            filesystem = self._get_uncached_fs()
            # fsspec's generic `find`, which FTP and SFTP use, otherwise omits a directory that it fails to list.
            options = {"on_error": "raise"} if self.authority and not filesystem.async_impl else {}
            files = filesystem.find(self.fs_path, detail=True, **options)
            prefix_length = len(self.fs_path.rstrip("/")) + 1
            return {
                self._decode_path(path[prefix_length:]): info
                for path, info in files.items()
                if path[prefix_length:] and not path.endswith("/")
            }
        return {}

    def read_json(self) -> Any:
        """Return the file's value, or None if the file is missing or corrupt."""
        return parse_json(self.read_bytes())

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n")

    def read_arrays(self) -> dict[str, Any] | None:
        """Return the arrays of an .npz file, or None if it is missing or corrupt."""
        content = io.BytesIO(self.read_bytes() or b"")
        with suppress(zipfile.BadZipFile, ValueError, EOFError), np.load(content) as archive:
            return dict(archive)
        return None

    def require_arrays(self) -> dict[str, Any]:
        if (arrays := self.read_arrays()) is None:
            raise RunError(f"{self} is missing or corrupt")
        return arrays

    def write_arrays(self, arrays: Mapping[str, Any]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self.write_bytes(buffer.getvalue())

    def load_or_compute_arrays(self, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if (arrays := self.read_arrays()) is None:
            arrays = compute()
            self.write_arrays(arrays)
        return arrays


def parse_json(content: bytes | None) -> Any:
    """Return the value, or None if `content` is None or invalid."""
    with suppress(ValueError):
        return json.loads(content or b"")
    return None


def format_file_version(info: Mapping[str, Any]) -> str:
    """Return the size in fsspec's `info`, followed by its content hashes or else by its timestamps."""
    parts = [info[key] for key in ("ETag", "etag", "md5Hash", "blob_id") if info.get(key)]
    if not parts:
        parts = [info.get(key) for key in ("mtime", "created", "LastModified", "last_modified", "updated")]
        parts += [info[key] for key in ("Last-Modified", "modify", "modificationTime") if key in info]
    return f"{info['size']} {' '.join(map(str, parts))}"


def parse_file_size(version: str) -> int:
    return int(version.split()[0])
