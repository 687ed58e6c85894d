"""A source of tar or zip archives. Each is indexed once, and each image is then read as a byte range."""

import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from hopool.data.sources.base import (
    MAX_IMAGE_BYTES,
    NO_CONTENT,
    Content,
    Listing,
    Row,
    SourceKind,
    build_archive_listing,
    build_catalogue,
    build_member_id,
    build_oversize_error,
    compute_placeholder_digest,
    get_archive_path,
)
from hopool.data.sources.columns import build_image_column_error
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.listing import SourceFiles, is_image, is_visible
from hopool.data.sources.members import (
    Member,
    inflate_member,
    iter_tar_members,
    iter_zip_members,
    read_member,
    resolve_links,
)
from hopool.data.sources.ranges import ByteRange, build_changed_error, read_byte_ranges
from hopool.data.sources.sidecars import (
    MAX_SIDECAR_BYTES,
    Annotation,
    build_annotation_columns,
    get_sidecar_suffixes,
    is_selected_image,
    parse_sidecar,
    split_key,
)
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import compute_digest
from hopool.job.settings import DataSettings

COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
ARCHIVE_SUFFIXES = (".tar", ".zip", *COMPRESSED_TAR_SUFFIXES)


class StoredImage(NamedTuple):
    offset: int
    size: int
    deflated: bool
    digest: int


class ArchiveScanner:
    """Collects the images and sidecars of one archive in a single pass over `file`."""

    def __init__(self, file: Any, archive_path: str, data: DataSettings) -> None:
        self.file, self.archive_path, self.data = file, archive_path, data
        self.sidecar_suffixes = get_sidecar_suffixes(data)
        self.images: dict[str, StoredImage] = {}
        self.sidecars: dict[str, Annotation | ValueError] = {}
        self.overwritten_names: list[str] = []

    def scan_members(self, members: Iterable[Member], prefix: str = "") -> dict[str, Member]:
        """Add `members` and the targets of their links, and return `members` by name."""
        members_by_name = {}
        for member in members:
            members_by_name[member.name] = member
            if member.link is None:
                self._add_member(prefix + member.name, member)
        targets = resolve_links(members_by_name)
        for name, target in sorted(targets.items(), key=lambda item: item[1].offset if item[1] else 0):
            self._add_member(prefix + name, target)
        return members_by_name

    def scan_nested_tars(self, members: Iterable[Member]) -> None:
        """Add the members of the uncompressed tars among `members`, as in ImageNet's training set."""
        for member in members:
            if member.name.lower().endswith(".tar") and member.link is None and is_visible(member.name):
                self.file.seek(member.offset)
                self.scan_members(iter_tar_members(self.file, self.data.encoding), f"{member.name}/")

    def _add_member(self, name: str, member: Member | None) -> None:
        if is_image(name):
            image = self._locate_image(name, member)
            if self.images.get(name, image).digest != image.digest:
                self.overwritten_names.append(name)
            self.images[name] = image
        elif (
            name.lower().endswith(self.sidecar_suffixes)
            and is_visible(name)
            and member
            and member.size < MAX_SIDECAR_BYTES
        ):
            self.sidecars[name] = parse_sidecar(name, read_member(self.file, member)[1], self.data)

    def _locate_image(self, name: str, member: Member | None) -> StoredImage:
        if member is None or member.size > MAX_IMAGE_BYTES:
            digest = compute_placeholder_digest(build_member_id(self.archive_path, ascii(name)))
            return StoredImage(NO_CONTENT, member.size if member else 0, False, digest)
        offset, content = read_member(self.file, member)
        return StoredImage(offset, member.stored_size, member.is_deflated, compute_digest(content))


def _scan_archive(archive: Location, path: str, data: DataSettings) -> ArchiveScanner:
    if archive.name.lower().endswith(COMPRESSED_TAR_SUFFIXES):
        raise RequestError(f"{archive} is a compressed tar, which has no random access: decompress it to a .tar")
    is_zip = archive.name.lower().endswith(".zip")
    with archive.translate_errors("read"), archive.open_binary() as file:
        try:
            scanner = ArchiveScanner(file, path, data)
            members = scanner.scan_members((iter_zip_members if is_zip else iter_tar_members)(file, data.encoding))
            if not scanner.images and not is_zip:
                scanner.scan_nested_tars(members.values())
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, struct.error, ValueError) as error:
            raise RequestError(f"{archive} is not a readable archive: {error}") from None
    return scanner


def _index_archive(root: Location, path: str, version: str, data: DataSettings) -> pa.Table:
    """Return the catalogue of the archive `root / path`, sorted by id, with the annotations in its sidecars."""
    archive = root / path
    scanner = _scan_archive(archive, path, data)
    names = sorted(name for name in scanner.images if is_selected_image(name, data))
    if scanner.images and not names:
        fields = sorted({split_key(name)[1] for name in scanner.images})
        raise build_image_column_error(f"no image in {archive} has the field {data.image_column!r}", fields)
    try:
        ids = pa.array([build_member_id(path, name) for name in names], pa.string())
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the name {error.object.encode(errors='surrogateescape')!r} in {archive} is not UTF-8: set data.encoding "
            "to the encoding of the archive's names, such as cp437 (Western Windows), cp932 (Japanese) or gbk (Chinese)"
        ) from None
    annotations = build_annotation_columns(names, scanner.sidecars, archive, data)
    # In a plain tar a repeated name is an update. Among labelled samples it may be another sample.
    if scanner.overwritten_names and annotations["label"].null_count < len(names):
        name = scanner.overwritten_names[0]
        raise RequestError(f"{archive} has different images named {name!r}: each sample needs a unique key")
    locations = {field: [getattr(scanner.images[name], field) for name in names] for field in StoredImage._fields}
    return build_catalogue(len(names), id=ids, archive=[len(path)] * len(names), **locations, **annotations)


def _list_archives(files: SourceFiles, data: DataSettings) -> Listing | None:
    return build_archive_listing(files, ARCHIVE_SUFFIXES)


def _get_byte_range(row: Row) -> ByteRange:
    return ByteRange(get_archive_path(row), row["offset"], row["offset"] + row["size"])


def _read_members(root: Location, rows: list[Row]) -> list[Content]:
    stored = read_byte_ranges(
        root, [_get_byte_range(row) for row in rows if row["offset"] != NO_CONTENT and row["size"]]
    )

    def get_content(row: Row) -> Content:
        if row["offset"] == NO_CONTENT and row["size"]:
            return build_oversize_error()
        if row["offset"] == NO_CONTENT:
            return UnreadableImageError("the file is a link whose target is not in the archive")
        content = stored.get(_get_byte_range(row), b"")
        try:
            return inflate_member(content) if row["deflated"] else content
        except zlib.error:
            raise build_changed_error(root / row["id"]) from None

    return list(map(get_content, rows))


ARCHIVES = SourceKind(
    "archives",
    ARCHIVE_SUFFIXES,
    _list_archives,
    _read_members,
    _index_archive,
    index_settings=("image_column", "split_column", "encoding"),
)
