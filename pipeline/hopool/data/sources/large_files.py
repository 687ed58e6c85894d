"""Images that are read by region: large local or remote files, and OME-Zarr images."""

__lazy_modules__ = ["zarr", "zarr.storage"]

import hashlib
import io
from dataclasses import dataclass
from itertools import batched
from typing import Any

import zarr
import zarr.storage

from hopool.files import Location

LARGE_FILE_BYTES = 16 * 2**20  # also the bytes of a large image that one task encodes
TIFF_SUFFIXES = (".tif", ".tiff", ".svs", ".btf")
REMOTE_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class LargeFile:
    """The content of a TIFF file or an OME-Zarr image, which has not been read. Storage errors raise `RunError`."""

    location: Location
    is_zarr: bool = False

    def open_file(self) -> Any:
        return _StorageFile(self.location)

    def open_group(self) -> Any:
        location = self.location

        class Store(zarr.storage.WrapperStore[Any]):
            async def get(self, *arguments: Any, **options: Any) -> Any:
                with location.translate_errors("read"):
                    return await super().get(*arguments, **options)

        return zarr.open_group(Store(location.open_zarr_store()), mode="r")

    def compute_digest(self) -> int:
        """Hash the content in bounded memory. A file gets the digest that its bytes would."""
        digest = hashlib.sha256()
        if self.is_zarr:
            for names in batched(sorted(self.location.list_tree()), 16):
                for name, content in zip(names, self.location.read_many(names), strict=True):
                    digest.update(name.encode() + hashlib.sha256(content or b"").digest())
        else:
            with self.location.translate_errors("read"), self.location.open_binary() as file:
                while chunk := file.read(LARGE_FILE_BYTES):
                    digest.update(chunk)
        return int.from_bytes(digest.digest()[:8], "little") or 1


class _StorageFile(io.RawIOBase):
    """A file whose read errors are `RunError`, so that a decoder's caller can tell them from corrupt content."""

    def __init__(self, location: Location) -> None:
        self._location = location
        with location.translate_errors("read"):
            # Adjacent rows of tiles are far apart in a file, so the cache needs several blocks.
            self._file = location.fs.open(location.fs_path, block_size=REMOTE_BLOCK_BYTES, cache_type="blockcache")

    def readinto(self, buffer: Any) -> int:
        with self._location.translate_errors("read"):
            return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
