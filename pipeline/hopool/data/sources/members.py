"""The members of tar and zip archives: their names, their byte ranges, and the targets of their links."""

import stat
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hopool.data.sources.base import MAX_IMAGE_BYTES

MAX_LINK_DEPTH = 40
MAX_LINK_BYTES = 4096
MAX_ALIASES_PER_MEMBER = 100
ZIP_ENCRYPTED_FLAG = 0x1
ZIP_UTF8_FLAG = 0x800


class Member(NamedTuple):
    name: str  # with surrogate escapes if it could not be decoded
    offset: int  # of the content in a tar; of the local header in a zip
    stored_size: int
    size: int
    is_zipped: bool = False
    is_deflated: bool = False
    link: str | None = None  # the target, relative to the root of the archive
    problem: str | None = None  # why the content cannot be read as a byte range


def inflate_member(content: bytes) -> bytes:
    return zlib.decompressobj(-15).decompress(content, MAX_IMAGE_BYTES)


def read_member(file: Any, member: Member) -> tuple[int, bytes]:
    """Return the offset of the member's stored bytes, and its content."""
    if member.problem:
        raise ValueError(f"{member.name!r} is {member.problem}")
    offset = member.offset
    if member.is_zipped:
        file.seek(offset + 26)  # The local header has 30 bytes, and ends with the lengths of two fields that follow.
        offset += 30 + sum(struct.unpack("<HH", file.read(4)))
    file.seek(offset)
    content = file.read(member.stored_size)
    return offset, inflate_member(content) if member.is_deflated else content


def _decode_name(name: str, encoding: str) -> str:
    """Decode with `encoding` a name that has surrogate escapes because it is not UTF-8."""
    if any("\udc80" <= character <= "\udcff" for character in ("" if name.isascii() else name)):
        with suppress(UnicodeDecodeError, LookupError):
            return name.encode(errors="surrogateescape").decode(encoding)
    return name


def _remove_dot_components(name: str) -> str:
    return "/".join(component for component in name.split("/") if component not in (".", ".."))


def _join_symbolic_link(name: str, target: str) -> str:
    return target if target.startswith("/") else name[: name.rfind("/") + 1] + target


def iter_tar_members(file: Any, encoding: str) -> Iterator[Member]:
    """Yield the files and links of the tar that starts at the current position of `file`."""
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = _remove_dot_components(_decode_name(entry.name, encoding))
            member = Member(name, entry.offset_data, entry.size, entry.size)
            if entry.issym():
                yield member._replace(link=_join_symbolic_link(name, _decode_name(entry.linkname, encoding)))
            elif entry.islnk():
                yield member._replace(link=_remove_dot_components(_decode_name(entry.linkname, encoding)).lstrip("/"))
            elif entry.isreg():
                yield member._replace(problem="a sparse file") if entry.issparse() else member
        # tarfile treats a truncated or corrupt header as the end of the archive.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is truncated")


def _get_zip_name(entry: zipfile.ZipInfo, encoding: str) -> str:
    """zipfile decodes a name as cp437 unless it is declared to be UTF-8, which macOS omits to do."""
    if entry.flag_bits & ZIP_UTF8_FLAG:
        return entry.filename
    raw_name = entry.orig_filename.encode("cp437")
    if struct.pack("<BL", 1, zlib.crc32(raw_name)) in entry.extra:  # the start of a valid Unicode Path field
        return entry.filename
    return _decode_name(raw_name.decode(errors="surrogateescape"), encoding)


def iter_zip_members(file: Any, encoding: str) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    for entry in entries:
        name = _remove_dot_components(_get_zip_name(entry, encoding).replace("\\", "/"))
        is_deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        member = Member(name, entry.header_offset, entry.compress_size, entry.file_size, True, is_deflated)
        if entry.flag_bits & ZIP_ENCRYPTED_FLAG or not (is_deflated or entry.compress_type == zipfile.ZIP_STORED):
            member = member._replace(problem="encrypted, or compressed by a method other than deflate")
        if stat.S_ISLNK(entry.external_attr >> 16) and entry.file_size <= MAX_LINK_BYTES:
            target = _decode_name(read_member(file, member)[1].decode(errors="surrogateescape"), encoding)
            member = member._replace(link=_join_symbolic_link(name, target))
        if not name.endswith("/"):
            yield member


def _resolve_path(path: str, members: Mapping[str, Member]) -> str | None:
    """Return `path` with every link followed, or None if it leaves the archive or its links form a cycle."""
    resolved: list[str] = []
    pending, link_count = path.split("/")[::-1], 0
    while pending:
        component = pending.pop()
        if component == "..":
            if not resolved:
                return None
            resolved.pop()
        elif component not in ("", "."):
            resolved.append(component)
            if (member := members.get("/".join(resolved))) and member.link is not None:
                link_count += 1
                if member.link.startswith("/") or link_count > MAX_LINK_DEPTH:
                    return None
                resolved.clear()
                pending += member.link.split("/")[::-1]
    return "/".join(resolved)


def resolve_links(members: Mapping[str, Member]) -> dict[str, Member | None]:
    """Return the file that each path through a link leads to, as if the archive were extracted; None if broken."""
    pending = [(name, name, frozenset[str]()) for name, member in members.items() if member.link is not None]
    names = sorted(members) if pending else []
    targets: dict[str, Member | None] = {}
    while pending:
        alias, name, ancestors = pending.pop()
        target = _resolve_path(name, members)
        targets[alias] = members.get(target) if target else None
        if target and target not in ancestors and not name.startswith(f"{target}/"):
            children = names[bisect_left(names, f"{target}/") : bisect_left(names, f"{target}0")]  # "0" follows "/".
            pending += [(alias + child.removeprefix(target), child, ancestors | {target}) for child in children]
        if len(targets) > MAX_ALIASES_PER_MEMBER * len(members):
            raise ValueError(f"its links give each member more than {MAX_ALIASES_PER_MEMBER} names")
    return targets
