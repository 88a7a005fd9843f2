"""What a parser finds in a file."""

import io
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from shoestring._arguments import text_of
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Range, Region

Kind: TypeAlias = Literal["safetensors", "npz", "npy", "torch", "shard", "unknown"]

SINGLE_TENSOR_NAME = "tensor"  # for a file that is one tensor and nothing else
_LONGEST_NAME = 2048  # in bytes, which leaves room for a path before it
_MOST_TENSORS = 1 << 19
_MOST_EXPANDED_BYTES = 1 << 28  # that a view with strides of 0 may stand for


class Malformed(Exception):
    """The bytes start like a known container, but do not go on like one."""


@dataclass
class ScanResult:
    """The tensors of one file, and what else is known of it."""

    kind: Kind = "unknown"
    tensors: dict[str, Region] = field(default_factory=dict)
    # Those inside objects, such as the parts of a sparse tensor, which mean nothing on their own.
    inner: dict[str, Region] = field(default_factory=dict)
    is_list: bool = False
    metadata: dict[str, str] = field(default_factory=dict)  # of a safetensors file
    others: list[str] = field(default_factory=list)  # in words, all else that it holds
    archives: list[Range] = field(default_factory=list)  # zips, whose checksums follow the values
    problem: str = ""  # why a file that starts like a container is of an unknown kind

    def add(self, name: str, region: Region, data: ByteArray, *, is_inner: bool = False) -> bool:
        """Takes a tensor if a packet can hold it, and says whether it did."""
        regions = self.inner if is_inner else self.tensors
        name = text_of(name)
        while name in regions and len(name) <= _LONGEST_NAME:
            name += "'"
        try:
            region.view(data)
        except (ValueError, TypeError, OverflowError):
            return False
        is_possible = region.nbytes <= max(region.end - region.offset, _MOST_EXPANDED_BYTES)
        if not is_possible or len(name.encode()) > _LONGEST_NAME or len(regions) >= _MOST_TENSORS:
            return False
        regions[name] = region
        return True


def checked_sizes(values: Any) -> tuple[int, ...]:
    """Checks a shape, or any other short sequence of sizes."""
    if not isinstance(values, list | tuple) or len(values) > 64:
        raise Malformed("a shape is not a list of sizes")
    if not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise Malformed("a size is not a whole number")
    return tuple(values)


class MappedReader(io.RawIOBase):
    """Mapped bytes as a file, for libraries that want one. BytesIO would copy them."""

    def __init__(self, data: ByteArray) -> None:
        self._data, self._position = data.data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        piece = self._data[self._position : end].tobytes()
        self._position += len(piece)
        return piece

    def readinto(self, buffer: Any) -> int:
        piece = self.read(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("an offset lies before the file's start")
        self._position = position
        return position
