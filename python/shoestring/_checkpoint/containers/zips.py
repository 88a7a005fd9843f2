"""Zip archives, which torch's files and NumPy's are."""

import shutil
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from shoestring._checkpoint.containers.scan_result import Malformed, MappedReader
from shoestring._checkpoint.files.inputs import ByteArray

MAGIC = b"PK\x03\x04"

_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_IS_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")  # its magic, flags, and the sizes of name and extra
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")  # the sizes of name, extra and comment


class Member(NamedTuple):
    """One file in an archive, and where its bytes lie."""

    name: str
    start: int
    end: int
    method: int  # of compression
    checksums: tuple[int, int]  # where its CRC-32 stands

    @property
    def is_stored(self) -> bool:
        """Whether those bytes are its content."""
        return self.method == zipfile.ZIP_STORED


def read_members(data: ByteArray) -> list[Member]:
    """Gives them in the directory's order. None overlap."""
    try:
        with zipfile.ZipFile(MappedReader(data)) as archive:
            infos, central = archive.infolist(), archive.start_dir
        members = []
        for info in infos:
            members.append(_locate(data, info, central))
            central += _CENTRAL_HEADER.size + sum(_CENTRAL_HEADER.unpack_from(data.data, central))
    except zipfile.BadZipFile:
        raise Malformed("it is cut short, or is a damaged zip") from None
    except (struct.error, OSError, OverflowError):
        raise Malformed("a member lies outside its zip") from None
    reached = 0
    for member in sorted(members, key=lambda member: member.start):
        if member.start < reached:
            raise Malformed("members of its zip overlap")
        reached = member.end
    return members


def refresh_checksums(data: ByteArray) -> list[tuple[int, bytes]]:
    """Gives the offsets and bytes that make each stored member's CRC-32 fit its content."""
    return [
        (place, zlib.crc32(data[member.start : member.end].data).to_bytes(4, "little"))
        for member in read_members(data)
        if member.is_stored
        for place in member.checksums
    ]


def recompress(data: ByteArray, methods: Sequence[int], out: BinaryIO) -> None:
    """Writes the archive again, with each member compressed by its own of these methods."""
    try:
        with zipfile.ZipFile(MappedReader(data)) as source, zipfile.ZipFile(out, "w") as target:
            target.comment = source.comment
            for info, method in zip(source.infolist(), methods, strict=True):
                copy = zipfile.ZipInfo(info.filename, info.date_time)
                copy.compress_type, copy.file_size = method, info.file_size
                copy.comment, copy.external_attr = info.comment, info.external_attr
                with source.open(info) as old, target.open(copy, "w") as new:
                    shutil.copyfileobj(old, new, 1 << 20)
    except OSError as error:
        if error.errno:
            raise
        raise Malformed(f"a member of its zip is damaged ({error})") from None
    except Exception as error:  # Each compression's module has its own.
        raise Malformed(f"a member of its zip cannot be read ({error})") from None


def _locate(data: ByteArray, info: zipfile.ZipInfo, central: int) -> Member:
    if info.header_offset < 0:
        raise struct.error
    magic, flags, *sizes = _LOCAL_HEADER.unpack_from(data.data, info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(sizes)
    end = start + info.compress_size
    if magic != MAGIC or end + _CENTRAL_HEADER.size > len(data):
        raise struct.error
    if flags & _IS_ENCRYPTED:
        raise Malformed("its zip is encrypted")
    local = info.header_offset + 14
    if flags & _HAS_DESCRIPTOR:
        local = end + 4 * (data[end : end + 4].tobytes() == _DESCRIPTOR_MAGIC)
    return Member(info.filename, start, end, info.compress_type, (local, central + 16))
