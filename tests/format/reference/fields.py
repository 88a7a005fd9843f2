"""Fields of whole bytes, and the envelope that packets and saved states share."""

import math
import struct

import numpy as np

from .errors import Corrupt, Unsupported, require
from .tensors import BY_NUMBER, Layout, hash64

MOST_ENTRIES = 2**20
LONGEST_NAME = 4096
ROLES = ["parameter", "gradient", "activation", "optimizer", "control_variate", "buffer"]


def unzigzag(number):
    return (number >> 1) ^ -(number & 1)


def utf8(data):
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Corrupt("text is UTF-8") from None


def tensor_name(data):
    require(len(data) <= LONGEST_NAME, "a name has at most 4096 bytes")
    return utf8(data)


def role_name(number):
    require(number < len(ROLES), "the role is known", Unsupported)
    return ROLES[number]


class Fields:
    """Reads fields from the front of some bytes."""

    def __init__(self, data):
        self.data = bytes(data)
        self.position = 0

    @classmethod
    def unsealed(cls, data, magic):
        """The fields between the version and the checksum."""
        require(len(data) >= 13 and data[:4] == magic, "the magic comes first")
        require(hash64(data[:-8]) == int.from_bytes(data[-8:], "little"), "the checksum holds")
        require(data[4] == 1, "the version is known", Unsupported)
        return cls(data[5:-8])

    def take(self, size):
        require(self.position + size <= len(self.data), "a field is whole")
        self.position += size
        return self.data[self.position - size : self.position]

    def rest(self):
        return self.take(len(self.data) - self.position)

    def finish(self):
        require(not self.rest(), "no byte is left over")

    def unsigned(self, size):
        return int.from_bytes(self.take(size), "little")

    def u8(self):
        return self.unsigned(1)

    def f64(self):
        return struct.unpack("<d", self.take(8))[0]

    def array(self, dtype, count):
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def varint(self):
        value = 0
        for shift in range(0, 64, 7):
            byte = self.u8()
            value |= (byte & 127) << shift
            if byte < 128:
                break
        require(byte < 128 and value < 2**64, "a varint has at most 64 bits")
        return value

    def sized(self):
        return self.take(self.varint())

    def text(self):
        return utf8(self.sized())

    def repeated(self, read):
        """A `varint` count, and that many of what `read` reads."""
        return [read() for _ in range(self.varint())]

    def entry_count(self):
        count = self.varint()
        require(count <= MOST_ENTRIES, "there are at most 2^20 entries")
        return count

    def layout(self):
        number = self.u8()
        require(number in BY_NUMBER, "the dtype is known", Unsupported)
        dtype, axes = BY_NUMBER[number], self.varint()
        require(axes <= 64, "there are at most 64 axes")
        shape = tuple(self.varint() for _ in range(axes))
        nbytes = dtype.itemsize * math.prod(max(length, 1) for length in shape)
        require(nbytes < 2**62, "a tensor takes under 2^62 bytes")
        return Layout(dtype, shape)

    def extras(self):
        pairs = self.repeated(lambda: (self.text(), self.value()))
        require(len(dict(pairs)) == len(pairs), "the names of extras are distinct")
        return dict(pairs)

    def value(self, *, in_list=False):
        match self.u8():
            case 0 | 1 as truth:
                return bool(truth)
            case 2:
                return unzigzag(self.varint())
            case 3:
                return self.f64()
            case 4:
                return self.text()
            case 5 if not in_list:
                return self.repeated(lambda: self.value(in_list=True))
        raise Unsupported("the tag of a value is known")
