"""Dtypes, layouts, slots and fingerprints."""

import math
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
from xxhash import xxh3_64_intdigest as hash64

DTYPES = [
    np.dtype(dtype)
    for dtype in (
        *(np.float32, np.float64, np.float16, ml_dtypes.bfloat16),
        *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        *(ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
        *(ml_dtypes.float8_e8m0fnu, np.bool_),
        *(np.int8, np.int16, np.int32, np.int64),
        *(np.uint8, np.uint16, np.uint32, np.uint64),
        *(np.complex64, np.complex128),
    )
]
CODED_AS = {8: np.uint8, 9: np.uint8, 18: np.float32, 19: np.float64, 21: np.uint8, 22: np.uint8}
# NumPy has nothing for these two, and the library gives records of one byte.
RECORDS = {21: np.dtype([("float4_e2m1fn_x2", "u1")]), 22: np.dtype([("opaque", "u1")])}
BY_NUMBER = dict(enumerate(DTYPES)) | RECORDS
NUMBERS = {dtype: number for number, dtype in BY_NUMBER.items()}
PIECE = 2**20


def is_float(value_type):
    return value_type in DTYPES[:8]


def words_of(values):
    """Views values as unsigned integers."""
    return values.view(f"u{values.itemsize}")


class Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple

    @classmethod
    def of(cls, array):
        return cls(array.dtype, array.shape)

    @property
    def value_type(self):
        return np.dtype(CODED_AS.get(NUMBERS[self.dtype], self.dtype))

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def count(self):
        """The number of values."""
        return self.nbytes // self.value_type.itemsize

    def tensor(self, values):
        return np.frombuffer(values.tobytes(), self.dtype).reshape(self.shape)


def values_of(array):
    return np.frombuffer(array.tobytes(), Layout.of(array).value_type)


def is_extra_state(name):
    return "_extra_state" in re.split("[./@]", name)


def slots(tensors):
    """Pairs of name and array, in the order of their slots."""
    if isinstance(tensors, list):
        return [(str(position), array) for position, array in enumerate(tensors)]
    counted = (item for item in tensors.items() if not is_extra_state(item[0]))
    return sorted(counted, key=lambda item: item[0].encode())


def varint(number):
    head = bytearray()
    while number >= 128:
        head.append(128 + number % 128)
        number //= 128
    return bytes([*head, number])


def summary(tensors):
    parts = [bytes([isinstance(tensors, list)])]
    for name, array in slots(tensors):
        parts += [varint(len(name.encode())), name.encode(), bytes([NUMBERS[array.dtype]])]
        parts += map(varint, (array.ndim, *array.shape))
    return b"".join(parts)


def layout_hash(tensors):
    return hash64(summary(tensors)) % 2**16


def fingerprint(tensors):
    parts = [summary(tensors)]
    for _, array in slots(tensors):
        data = array.tobytes()
        for start in range(0, len(data), PIECE):
            parts.append(hash64(data[start : start + PIECE]).to_bytes(8, "little"))
    return hash64(b"".join(parts))
