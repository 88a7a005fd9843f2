"""The range decoder of a stream's head, and the sections at its end."""

from collections import defaultdict

import numpy as np

from .errors import require
from .fields import unzigzag


class BitModel:
    def __init__(self):
        self.zero = 32768
        self.seen = 0

    def learn(self, bit):
        goal = 32 if bit else 65504
        self.zero += (goal - self.zero) * (32768 // (self.seen + 2)) >> 15
        self.seen = min(self.seen + 1, 254)


class NumberModel:
    def __init__(self):
        self.longer = defaultdict(BitModel)
        self.top = defaultdict(BitModel)


class Bits:
    """A section of bits."""

    def __init__(self, data):
        self.data = data
        self.position = 0

    def take(self, size):
        start, self.position = self.position, self.position + size
        require(self.position <= 8 * len(self.data), "a section has the bits that are read")
        window = int.from_bytes(self.data[start // 8 : self.position // 8 + 1], "little")
        return (window >> start % 8) % 2**size

    def finish(self):
        require(8 * len(self.data) - self.position < 8, "no byte of bits is left over")


class Stream:
    """As a context manager, it checks on leaving that all of it was used."""

    def __init__(self, data):
        self.data = data
        self.untaken = len(data)
        self.read = 4
        self.range = 2**32 - 1
        self.code = int.from_bytes(data[:4].ljust(4, b"\0"), "big")
        require(self.code < self.range, "the code starts below the range")

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None:
            unwritten = 3 if self.range >= 2**25 else 2
            require(self.untaken == self.read - unwritten, "the head ends where sections start")

    def attached(self, size):
        require(size <= self.untaken, "a section lies within its stream")
        self.untaken -= size
        return self.data[self.untaken : self.untaken + size]

    def attached_bits(self, count):
        return Bits(self.attached((count + 7) // 8))

    def attached_fields(self, count, size):
        """An array of `count` fields of `size` bits, at most 8."""
        bits = self.attached_bits(count * size)
        return np.array([bits.take(size) for _ in range(count)], np.uint8)

    def section(self):
        return self.attached(self.number())

    def narrow(self, start, size):
        self.code -= start
        self.range = size
        while self.range < 2**24:
            self.code = self.code * 256 + sum(self.data[self.read : self.read + 1])
            self.range *= 256
            self.read += 1

    def bit(self, model):
        split = self.range * model.zero >> 16
        bit = self.code >= split
        if bit:
            self.narrow(split, self.range - split)
        else:
            self.narrow(0, split)
        model.learn(bit)
        return bit

    def raw(self, size):
        value = 0
        while size > 0:
            m = min(size, 16)
            part = self.range >> m
            digits = self.code // part
            require(digits < 2**m, "raw digits fit their bits")
            self.narrow(digits * part, part)
            value = value << m | digits
            size -= m
        return value

    def number(self, model=None):
        model = model or NumberModel()
        length = 0
        while self.bit(model.longer[min(length, 23)]):
            length += 1
            require(length < 64, "a number's length is below 64")
        if length == 0:
            return 0
        top = 2 + self.bit(model.top[min(length, 23)])
        return (top << length - 1) + self.raw(length - 1) - 1

    def signed(self, model=None):
        return unzigzag(self.number(model))

    def symbol(self, table):
        part = self.range >> 12
        slot = self.code // part
        require(slot < 4096, "a slot is below 4096")
        symbol = table.symbol_at[slot]
        self.narrow(table.start[symbol] * part, table.frequency[symbol] * part)
        return symbol
