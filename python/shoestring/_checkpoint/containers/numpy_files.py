"""NumPy's .npy files, and its archives of them."""

import math
import tokenize
import warnings

import numpy as np

from shoestring._checkpoint.containers.found import LONE_NAME, Found, Malformed, Stream, counts
from shoestring._checkpoint.containers.zips import Member
from shoestring._checkpoint.inputs import Octets
from shoestring._checkpoint.regions import Region
from shoestring._views import is_packable

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 14


def scan_array(data: Octets) -> Found:
    """Takes a whole .npy file."""
    found = Found("npy")
    _add(found, LONE_NAME, data, 0, len(data))
    return found


def scan_archive(data: Octets, members: list[Member]) -> Found:
    """Takes any zip. One with no .npy in it is of an unknown kind."""
    if not any(member.name.endswith(".npy") for member in members):
        return Found()
    found = Found("npz")
    for member in members:
        if member.is_stored and member.name.endswith(".npy"):
            _add(found, member.name.removesuffix(".npy"), data, member.start, member.end)
        else:
            found.others.append(repr(member.name))
    return found


def _add(found: Found, name: str, data: Octets, start: int, end: int) -> None:
    stream = Stream(data[start : min(end, start + _LONGEST_HEADER)])
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():  # about files from Python 2, and old names of dtypes
            warnings.simplefilter("ignore")
            shape, is_fortran, dtype = read(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, MemoryError, tokenize.TokenError):
        found.others.append(repr(name))
        return
    shape = counts(shape)
    region = Region(start + stream.tell(), dtype, shape)
    if is_fortran:
        strides = tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        region = Region.strided(region.offset, dtype, shape, strides)
    if is_packable(dtype) and region.end > end:
        raise Malformed("it is cut short")
    if not (is_packable(dtype) and found.add(name, region, data)):
        found.others.append(repr(name))
