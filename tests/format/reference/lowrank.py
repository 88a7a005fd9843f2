"""Codec 4: a product of two factors, and `auto` on top of it."""

import functools
import math

import numpy as np

from . import auto
from .classes import read_classes
from .codes import Table, clamp, interleaved
from .errors import require
from .fields import Fields, unzigzag
from .streams import Bits, NumberModel, Stream
from .tiles import grid
from .values import add_steps


def decode(payload, target):
    target.require_floats()
    require(target.layout.count > 0, "a low-rank tensor has values")
    fields = Fields(payload)
    with Stream(fields.sized()) as stream:
        product, exponent = read_product(stream, grid(target.layout))
    y = product.ravel()[: target.layout.count].astype(np.float32)
    baseline = add_steps(target.base, y, 2.0**exponent, target.nonnegative)
    return auto.decode(fields.rest(), target._replace(base=baseline))


def read_product(stream, matrix):
    rows, columns = matrix.rows, matrix.columns
    rank = stream.number() + 1
    require(rank <= min(256, rows, columns), "the rank is at most 256, rows and columns")
    if columns < rows:
        right, left = read_factor(stream, columns, rank), read_factor(stream, rows, rank)
    else:
        left, right = read_factor(stream, rows, rank), read_factor(stream, columns, rank)
    exponent = stream.signed() - 32
    require(abs(exponent) <= 960, "a product's exponent is within 960")
    return (left @ right.T).astype(np.int32), exponent


def read_factor(stream, lines, rank):
    steps = read_steps(stream, rank)
    taps = read_taps(stream)
    innovations = read_levels(stream, lines, rank) * steps
    factor = np.zeros((lines, rank), np.int64)
    for line in range(lines):
        past = sum(weight * factor[line - lag] for lag, weight in taps if lag <= line)
        factor[line] = ((16 + past >> 5) + innovations[line]).astype(np.int16)
    return factor


def read_steps(stream, rank):
    codes, code_model = [stream.raw(7)], NumberModel()
    for _ in range(rank - 1):
        codes.append(codes[-1] + stream.signed(code_model))
    require(all(0 <= code <= 119 for code in codes), "a step's code is from 0 to 119")
    return np.array([(8 + code % 8 << code // 8) // 8 for code in codes])


def read_taps(stream):
    count = stream.number()
    require(count <= 8, "there are at most 8 taps")
    return [(stream.raw(6) + 1, stream.raw(7) - 64) for _ in range(count)]


def read_offsets(stream, rank, offset):
    offsets, offset_model = [], NumberModel()
    for _ in range(rank):
        change = stream.signed(offset_model)
        require(abs(change) <= 256, "an offset changes by at most 256")
        offsets.append(offset := offset + change)
    return offsets


def read_levels(stream, lines, rank):
    shape = stream.raw(2)
    classes = read_classes(stream, lines, adaptive=True)
    offsets = read_offsets(stream, rank, 20 - classes.scores[-1])
    low_bits = Bits(stream.section())
    shifts, tables = [], []
    for w in np.add.outer(classes.line_scores, offsets).ravel().tolist():
        shifts.append(clamp((w - 27) // 4, 0, 12))
        tables.append(bell(shape, clamp(w - 4 * shifts[-1], 0, 30)))
    if stream.raw(1):
        symbols = interleaved(stream.section(), tables)
    else:
        symbols = [stream.symbol(table) for table in tables]
    levels = []
    for symbol, shift, table in zip(symbols, shifts, tables, strict=True):
        half = 2**shift // 2
        if symbol == len(table.frequency) - 1:
            levels.append(low_bits.take(16) - half)
        else:
            levels.append((unzigzag(symbol) << shift) + low_bits.take(shift) - half)
    low_bits.finish()
    return np.reshape(levels, (lines, rank))


def sum_in_order(terms):
    """The built-in `sum` compensates for rounding, which the format does not."""
    return functools.reduce(float.__add__, terms)


@functools.cache
def bell(shape, i):
    """A table whose last symbol is the escape."""
    v = 2.0 ** (i // 2 - 10) * (181 / 128 if i % 2 else 1)
    r = v / (2.125 * v + 0.25)
    q = (1, 2, 3, 5)[shape]

    def h(x):
        height = 1 / (1 + x * x / (v * 2 ** (q + 1)))
        for _ in range(q):
            height *= height
        return height

    def area_of(level):
        a, b = max(level - r, 0), (level - r) + 1
        return (b - a) * sum_in_order(h(a + (b - a) * (p + 0.5) / 8) for p in range(8))

    area = [area_of(level) for level in range(128)]
    total = sum_in_order(area)
    beyond, others = total - area[0], []
    for level in range(1, 128):
        share = area[level] / total * 2048
        if level > 1 and share < 0.125:
            break
        others += [math.floor(max(share + 0.5, 1))] * 2
        beyond -= area[level]
    others.append(math.floor(max(beyond / total * 4096, 1)))
    return Table([4096 - sum(others), *others])
