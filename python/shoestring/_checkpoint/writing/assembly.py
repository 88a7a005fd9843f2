"""Putting a file together from its plain bytes and its tensors."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from shoestring import _core
from shoestring._checkpoint.containers import zips
from shoestring._checkpoint.containers.scan_result import Malformed
from shoestring._checkpoint.errors import malformed_error
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Range, Region, fill, plain_ranges
from shoestring._checkpoint.writing.sources import Source

# Hands the bytes that no dense region covers, in order, to the function that it is given.
PlainBytes: TypeAlias = Callable[[Callable[[bytes | ByteArray], None]], None]


class PlacedTensor(NamedTuple):
    """A tensor, and where it goes."""

    source: Source
    name: str
    region: Region


@dataclass(frozen=True)
class FileParts:
    """All that a file is made of."""

    size: int
    plain: PlainBytes
    tensors: Sequence[PlacedTensor] = ()
    archives: Sequence[Range] = ()  # zips in it whose checksums may no longer fit

    def write(self, file: BinaryIO) -> None:
        """Writes the whole file. `file` must be new, and open for reading too."""
        self.write_plain(file)
        direct, others = _split(self.tensors)
        for source in {id(each.source): each.source for each in direct}.values():
            source.write(file.fileno(), {n: r.offset for own, n, r in direct if own is source})
        if others:
            fill(file, ((region, source.read(name)) for source, name, region in others))
        if self.archives and self.size:
            self._refresh_checksums(file)

    def write_plain(self, file: BinaryIO) -> None:
        """Writes the plain bytes, and leaves holes for the tensors."""
        os.ftruncate(file.fileno(), self.size)
        ranges = plain_ranges(self.size, (each.region for each in self.tensors))[::-1]

        def take(piece: bytes | ByteArray) -> None:
            rest = np.frombuffer(piece, np.uint8)
            while len(rest):
                start, end = ranges.pop()
                _core.write_at(file.fileno(), rest[: end - start], start)
                if len(rest) < end - start:
                    ranges.append((start + len(rest), end))
                rest = rest[end - start :]

        self.plain(take)

    def _refresh_checksums(self, file: BinaryIO) -> None:
        data = _core.MappedFile(file.fileno(), self.size).bytes()
        for start, end in self.archives:
            try:
                patches = zips.refresh_checksums(data[start:end])
            except (Malformed, ValueError, NotImplementedError):
                raise malformed_error() from None
            for offset, checksum in patches:
                os.pwrite(file.fileno(), checksum, start + offset)


def _split(tensors: Sequence[PlacedTensor]) -> tuple[list[PlacedTensor], list[PlacedTensor]]:
    """Gives those that can be written piece by piece, and those that must come after, in turn.

    Views that overlap differ under a budget. Then the later wins, and integers are the last.
    """
    direct, others, reached = [], [], 0
    for placed in sorted(tensors, key=lambda each: (each.region.offset, -each.region.end)):
        region = placed.region
        if region.strides is None and region.dtype.isnative and region.offset >= reached:
            direct.append(placed)
            reached = region.end
        else:
            others.append(placed)
    return direct, sorted(others, key=lambda each: each.region.dtype.kind in "biu")
