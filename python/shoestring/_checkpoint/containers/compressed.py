"""Archives with compressed members, as `np.savez_compressed` writes.

Their tensors lie in no range of the file. So what is packed is its *image*: the same archive with
every member stored. Under a budget, the image is compressed anew on unpacking. Otherwise a
*wrapping* travels too, which is all that it takes to make the very same file from the image.
"""

import zipfile
from functools import partial
from typing import BinaryIO

import numpy as np

from shoestring import _core
from shoestring._checkpoint.containers import zips
from shoestring._checkpoint.containers.scan_result import Malformed
from shoestring._checkpoint.files.inputs import ByteArray, spool
from shoestring._errors import CorruptPacket

_HEAD = np.dtype("<u8")
_AS_IS = 2**64 - 1


def methods_of(data: ByteArray) -> list[int]:
    """Gives each member's compression, or nothing if all are stored."""
    methods = [member.method for member in zips.read_members(data)]
    return methods if any(methods) else []


def image_of(data: ByteArray, methods: list[int]) -> ByteArray:
    """Gives the archive with no member compressed, in a temporary file. Raises Malformed."""
    return spool(partial(zips.recompress, data, [zipfile.ZIP_STORED] * len(methods)))


def wrapping_of(data: ByteArray, image: ByteArray) -> ByteArray:
    """Gives the records that turn the image back into `data`. docs/format.md describes them."""

    def write(out: BinaryIO) -> None:
        def record(start: int, end: int, content: bytes | memoryview) -> None:
            out.write(np.array([start, end, len(content)], _HEAD).data)
            out.write(content)

        reached = 0
        pairs = zip(zips.read_members(data), zips.read_members(image), strict=True)
        for member, stored in sorted(pairs, key=lambda pair: pair[0].start):
            choices = _choices(member, data, image[stored.start : stored.end])
            if choices is not None:
                record(_AS_IS, 0, data[reached : member.start].data)
                record(stored.start, stored.end, choices)
                reached = member.end
        record(_AS_IS, 0, data[reached:].data)

    return spool(write)


def wrap(image: ByteArray, wrapping: ByteArray, out: BinaryIO) -> None:
    """Writes the file that `wrapping_of` was given. Takes untrusted records."""
    room = len(image)
    while len(wrapping):
        head, wrapping = np.split(wrapping, [3 * _HEAD.itemsize])
        start, end, size = np.frombuffer(head.tobytes().ljust(3 * _HEAD.itemsize), _HEAD).tolist()
        room -= 0 if start == _AS_IS else end - start
        if size > len(wrapping) or not (
            start == _AS_IS or (start <= end <= len(image) and room >= 0)
        ):
            raise CorruptPacket("the packet's description of a compressed file is malformed")
        content, wrapping = np.split(wrapping, [size])
        if start == _AS_IS:
            out.write(content.data)
        else:
            out.write(
                _core.restore_literals(content, image[start:end]) if size else image[start:end].data
            )


def compress(image: ByteArray, methods: list[int], out: BinaryIO) -> None:
    """Writes the archive anew. Takes an untrusted image."""
    try:
        zips.recompress(image, methods, out)
    except Malformed as error:
        raise CorruptPacket(f"a compressed file in the packet is malformed: {error}") from None


def _choices(member: zips.Member, data: ByteArray, content: ByteArray) -> bytes | None:
    """Gives what it takes to compress `content` into the very same member again.

    That is no bytes for a stored member, and None if the member must travel as it is.
    """
    stream = data[member.start : member.end]
    if member.is_stored:
        return b"" if len(stream) == len(content) else None
    if member.method != zipfile.ZIP_DEFLATED:
        return None
    try:
        choices = _core.strip_literals(stream)
        is_restored = (
            _core.restore_literals(np.frombuffer(choices, np.uint8), content) == stream.data
        )
    except CorruptPacket:
        return None
    return choices if is_restored else None
