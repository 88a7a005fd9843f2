"""NumPy's .npy files, and its archives of them."""

import math
import tokenize
import warnings

import numpy as np

from shoestring._checkpoint.containers.scan_result import (
    SINGLE_TENSOR_NAME,
    Malformed,
    MappedReader,
    ScanResult,
    checked_sizes,
)
from shoestring._checkpoint.containers.zips import Member
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Region
from shoestring._views import is_packable

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 14


def scan_array(data: ByteArray) -> ScanResult:
    """Takes a whole .npy file."""
    found = ScanResult("npy")
    _add(found, SINGLE_TENSOR_NAME, data, 0, len(data))
    return found


def scan_archive(data: ByteArray, members: list[Member]) -> ScanResult:
    """Takes any zip. One with no .npy in it is of an unknown kind."""
    if not any(member.name.endswith(".npy") for member in members):
        return ScanResult()
    found = ScanResult("npz")
    for member in members:
        if member.is_stored and member.name.endswith(".npy"):
            _add(found, member.name.removesuffix(".npy"), data, member.start, member.end)
        else:
            found.others.append(repr(member.name))
    return found


def _add(found: ScanResult, name: str, data: ByteArray, start: int, end: int) -> None:
    stream = MappedReader(data[start : min(end, start + _LONGEST_HEADER)])
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():  # about files from Python 2, and old names of dtypes
            warnings.simplefilter("ignore")
            shape, is_fortran, dtype = read(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, MemoryError, tokenize.TokenError):
        found.others.append(repr(name))
        return
    shape = checked_sizes(shape)
    region = Region(start + stream.tell(), dtype, shape)
    if is_fortran:
        strides = tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        region = Region.strided(region.offset, dtype, shape, strides)
    if is_packable(dtype) and region.end > end:
        raise Malformed("it is cut short")
    if not (is_packable(dtype) and found.add(name, region, data)):
        found.others.append(repr(name))
