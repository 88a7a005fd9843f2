"""Where tensors lie in a file, and which of its bytes they leave."""

import math
import mmap
import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from shoestring._checkpoint.files.inputs import ByteArray, spool

Array: TypeAlias = npt.NDArray[Any]
Range: TypeAlias = tuple[int, int]
_Key = TypeVar("_Key")

# Up to this many bytes of gapped tensors travel twice, to spare a copy of their file.
_MOST_UNMASKED = 4096


class Layout(NamedTuple):
    """What is known of a tensor before it is decoded."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Region(NamedTuple):
    """A tensor's place. Its dtype has the file's byte order, and strides are in bytes."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # for row-major order

    @classmethod
    def strided(
        cls, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> "Region":
        """Leaves out strides that are those of row-major order."""
        region = cls(offset, dtype, shape, strides)
        is_row_major = region.nbytes == 0 or _fills(
            dtype, zip(strides[::-1], shape[::-1], strict=True)
        )
        return cls(offset, dtype, shape) if is_row_major else region

    @property
    def layout(self) -> Layout:
        """Its dtype, in the machine's byte order, and its shape."""
        return Layout(self.dtype if self.dtype.isnative else self.dtype.newbyteorder(), self.shape)

    @property
    def nbytes(self) -> int:
        """The size of its elements, without any gaps between them."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        if self.strides is None:
            return self.offset + self.nbytes
        spans = (
            stride * (length - 1) for stride, length in zip(self.strides, self.shape, strict=True)
        )
        return self.offset + sum(spans) + self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether each byte up to its end is of one element, as when it is only transposed."""
        return self.strides is None or _fills(
            self.dtype, sorted(zip(self.strides, self.shape, strict=True))
        )

    def view(self, data: Any) -> Array:
        """Views the tensor in `data`. Raises ValueError or TypeError if it does not fit there."""
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)


def distinct_regions(regions: Mapping[_Key, Region]) -> dict[_Key, Region]:
    """Leaves out empty regions, and second names for one."""
    firsts: dict[Region, _Key] = {}
    for key, region in regions.items():
        if region.nbytes:
            firsts.setdefault(region, key)
    return {key: region for region, key in firsts.items()}


def plain_ranges(size: int, regions: Iterable[Region]) -> list[Range]:
    """Gives the stretches of a file that no dense region covers."""
    ranges, reached = [], 0
    for start, end in sorted((each.offset, each.end) for each in regions if each.is_dense):
        if start > reached:
            ranges.append((reached, start))
        reached = max(reached, end)
    return ranges + [(reached, size)] * (size > reached)


def plain_pieces(data: ByteArray, regions: list[Region]) -> list[ByteArray]:
    """Gives the bytes of `plain_ranges`, with zeros for the elements of regions that have gaps."""
    gapped = [region for region in regions if not region.is_dense]

    def write_masked(file: BinaryIO) -> None:
        file.write(data.data)
        file.flush()
        fill(file, [(region, np.zeros((), region.dtype)) for region in gapped])

    if sum(region.nbytes for region in gapped) > _MOST_UNMASKED:
        masked = spool(write_masked)
        return [masked[start:end] for start, end in plain_ranges(len(data), regions)]
    return [data[start:end] for start, end in plain_ranges(len(data), regions)]


def fill(file: BinaryIO, values: Iterable[tuple[Region, Array]]) -> None:
    """Writes to regions of any layout, in turn, within a file that has its full size."""
    size = os.fstat(file.fileno()).st_size
    if hasattr(os, "posix_fallocate"):  # Or a full disk would be a signal, and no error.
        os.posix_fallocate(file.fileno(), 0, size)
    mapped = mmap.mmap(file.fileno(), size)
    for region, array in values:
        region.view(mapped)[...] = array


def _fills(dtype: np.dtype[Any], axes: Iterable[tuple[int, int]]) -> bool:
    """Whether these strides and lengths, from the innermost axis out, leave no gaps."""
    expected = dtype.itemsize
    for stride, length in axes:
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True
