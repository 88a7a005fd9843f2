"""Writes packets and saved states field by field, whether or not they are well formed."""

import struct
import zlib
from collections import defaultdict

import numpy as np

from reference.packet import CODECS
from reference.streams import BitModel, NumberModel
from reference.tensors import DTYPES, fingerprint, hash64, layout_hash, varint


def u8(*numbers):
    return bytes(numbers)


def f32(*numbers):
    return struct.pack(f"<{len(numbers)}f", *numbers)


def f64(*numbers):
    return struct.pack(f"<{len(numbers)}d", *numbers)


def sized(data):
    return varint(len(data)) + data


def counted(*items):
    return varint(len(items)) + b"".join(items)


def layout(*shape, dtype=np.float32):
    return u8(DTYPES.index(dtype)) + counted(*map(varint, shape))


def name(middle, a=0, b=0):
    return u8(a, b) + sized(middle)


def coded(codec, payload=b"", *, nonnegative=False):
    """What follows an entry's layout or slot. A tied entry's payload is its index."""
    kind = varint(16 * CODECS.index(codec) + 8 * nonnegative)
    return kind + (varint(payload) if codec == "tied" else sized(bytes(payload)))


def sealed(body):
    return body + hash64(body).to_bytes(8, "little")


def packet(*entries, base=None, flags=0, extras=(), manifest=None):
    header = b"SHOE" + u8(1, flags + (base is not None) + 4 * (manifest is not None))
    if base is not None:
        header += struct.pack("<QH", fingerprint(base), layout_hash(base))
    header += counted(*extras)
    if manifest is not None:
        header += sized(zlib.compress(manifest)[2:-4])  # without zlib's wrapper
    return sealed(header + counted(*entries))


def lone(codec, payload, *shape, dtype=np.float32):
    """A packet of one tensor, with no base."""
    return packet(name(b"w") + layout(*shape, dtype=dtype) + coded(codec, payload))


def lanes(words=(), first=2**15):
    """A section of words and states, in which all states but the first are at their end."""
    return struct.pack(f"<{len(words)}H32I", *words, first, *[2**15] * 31)


class Stream:
    """A range encoder. Calls chain, and models are shared by their names."""

    def __init__(self):
        self.low, self.range, self.size = 0, 2**32 - 1, 4
        self.sections = b""
        self.reset()

    def reset(self):
        """Makes every model fresh."""
        self.bit_models, self.number_models = defaultdict(BitModel), defaultdict(NumberModel)
        return self

    def __bytes__(self):
        unwritten = 3 if self.range >= 2**25 else 2
        head = -(-self.low // 256**unwritten)
        return head.to_bytes(self.size - unwritten, "big") + self.sections

    def narrow(self, start, size):
        self.low, self.range = self.low + start, size
        while self.range < 2**24:
            self.low, self.range, self.size = self.low * 256, self.range * 256, self.size + 1
        return self

    def bit(self, bit, model):
        if not isinstance(model, BitModel):
            model = self.bit_models[model]
        split = self.range * model.zero >> 16
        model.learn(bit)
        return self.narrow(split, self.range - split) if bit else self.narrow(0, split)

    def raw(self, value, size):
        while size > 0:
            m = min(size, 16)
            size -= m
            self.narrow((value >> size) % 2**m * (self.range >> m), self.range >> m)
        return self

    def number(self, value, model=None):
        model = self.number_models[model] if model else NumberModel()
        length = (value + 1).bit_length() - 1
        for i in range(length + 1):
            self.bit(i < length, model.longer[min(i, 23)])
        if length:
            self.bit((value + 1 >> length - 1) % 2, model.top[min(length, 23)])
            self.raw(value + 1, length - 1)
        return self

    def signed(self, value, model=None):
        return self.number(2 * value if value >= 0 else -2 * value - 1, model)

    def attach(self, data):
        self.sections = data + self.sections
        return self

    def section(self, data):
        return self.number(len(data)).attach(data)

    def table(self, *roots):
        root = 0
        self.number(len(roots) - 1, "last")
        for s in reversed(range(len(roots))):
            self.signed(roots[s] - root, ("root", s % 2, min((root.bit_length() + 1) // 2, 3)))
            root = roots[s]
        return self

    def rice(self, *numbers, shift=0, after=""):
        """At most one group. `after` is bits that follow the high parts."""
        if not numbers:
            return self
        high = "".join("0" * (number >> shift) + "1" for number in numbers) + after
        low = sum(number % 2**shift << i * shift for i, number in enumerate(numbers))
        self.signed(shift).section(int(high[::-1], 2).to_bytes((len(high) + 7) // 8, "little"))
        return self.attach(low.to_bytes((len(numbers) * shift + 7) // 8, "little"))


AUTO = u8(0) + sized(b"auto")
PAIR = layout(2)


def residual(tensor=b"w", shape=PAIR, values=b"", negatives=0):
    return sized(tensor) + shape + u8(negatives) + sized(values)


def receipt(index=0, *tiles):
    return bytes(8) + counted(varint(index) + counted(*map(sized, tiles)))


def sender(*residuals, budget=b"\0", effort=0, policy=AUTO, roles=b"\0\0", receipts=()):
    options = budget + u8(effort) + policy + roles
    return sealed(b"SHOS\1" + options + sized(counted(*receipts)) + counted(*residuals))


def publisher(*names, flags=0, inner=None, ties=None, patches=()):
    """Its tensors are two float32 zeros each."""
    inner = inner or sender(*map(residual, names))
    ties = bytes(ties or range(len(names)))
    header = b"SHOP" + u8(1, flags, 64) + counted()
    return sealed(
        header + sized(inner) + bytes(8 * len(names)) + ties + counted(*map(sized, patches))
    )
