"""Codec 2: levels of one step."""

import math
from collections import defaultdict

import numpy as np

from .classes import read_classes
from .codes import Running, after_gaps, clamp, rice, symbols
from .errors import Unsupported, require
from .streams import BitModel, Bits
from .tiles import streams
from .values import add_steps, level_zero

ADAPTIVE, RICE, DENSE = range(3)
VERBATIM = 2**24


def decode(payload, target):
    target.require_floats()
    values = target.base.copy()
    for tile, stream in streams(payload, target.layout):
        base = values[tile.places]
        if stream:
            values[tile.places] = decode_tile(stream, tile, base, target.nonnegative)
        else:
            values[tile.places] = level_zero(base, target.nonnegative)
    return values


def decode_tile(stream, tile, base, nonnegative):
    has_verbatim, form = divmod(stream.number(), 4)
    require(has_verbatim <= 1 and form <= DENSE, "the features are known", Unsupported)
    step, centroid_one, centroid_others = read_quantizer(stream)
    verbatim = stream.section() if has_verbatim else b""
    levels = read_levels(stream, tile, form)

    magnitudes = np.abs(levels)
    centroids = np.where(magnitudes == 1, centroid_one, centroid_others)
    y = ((magnitudes + centroids) * np.sign(levels)).astype(np.float32)
    values = add_steps(base, y, step, nonnegative)
    exact = np.flatnonzero(magnitudes == VERBATIM)
    require(len(verbatim) == len(exact) * base.itemsize, "verbatim values match their levels")
    values[exact] = np.frombuffer(verbatim, base.dtype)
    return values


def read_quantizer(stream):
    exponent = stream.signed() - 8
    require(abs(exponent) <= 1021, "a step's exponent is within 1021")
    digits = stream.number()
    require(digits <= 22, "a step's digits are at most 22")
    digits += 7 if digits else 0
    step = math.ldexp(1 + stream.raw(digits) / 2**digits, exponent)
    centroid_one = (stream.raw(6) - 24) / 64
    centroid_others = (stream.raw(6) - 24) / 64 if digits else 0
    return step, centroid_one, centroid_others


def read_levels(stream, tile, form):
    rows = read_classes(stream, tile.rows, adaptive=form == ADAPTIVE)
    columns = read_classes(stream, tile.width, adaptive=form == ADAPTIVE)
    contexts = np.add.outer(rows.line_scores, columns.line_scores).ravel()
    if form == DENSE:
        return read_dense(stream, contexts[: tile.count])

    row_classes, column_classes = np.meshgrid(rows.lines, columns.lines, indexing="ij")
    walk = np.lexsort((column_classes.ravel(), row_classes.ravel(), -contexts))
    n = stream.number() + 1
    require(n <= tile.count, "there are no more nonzeros than values")
    levels = np.zeros(tile.count, int)
    read = read_adaptive if form == ADAPTIVE else read_rice
    for cell, level in read(stream, n, tile, walk):
        levels[cell] = level
    return levels


def cell_at(walk, position, tile):
    require(position < len(walk) and walk[position] < tile.count, "a nonzero is a tile's value")
    return int(walk[position])


def read_dense(stream, contexts):
    lowest = stream.number()
    require(lowest <= 200, "the lowest context is at most 200")
    tables = stream.number() + 1
    require(tables <= 32, "there are at most 32 tables")
    tokens = symbols(stream, 185, tables, np.clip(contexts - lowest, 0, tables - 1))
    low_bits = Bits(stream.section())
    levels = []
    for token in tokens:
        bucket = (token + 1) // 2
        if bucket < 8:
            magnitude = bucket
        elif bucket == 92:
            magnitude = VERBATIM
        else:
            m = bucket // 4 - 1
            magnitude = (4 + bucket % 4 << m) + low_bits.take(m)
        levels.append(-magnitude if token % 2 else magnitude)
    low_bits.finish()
    return np.array(levels)


def read_rice(stream, n, tile, walk):
    """Yields the cell and the level of each nonzero."""
    h = stream.number()
    require(h <= n, "there are no more high levels than nonzeros")
    gaps, high_gaps, high_levels = rice(stream, n), rice(stream, h), rice(stream, h)
    signs = stream.attached_bits(n)
    magnitudes = [1] * n
    for nonzero, high_level in zip(after_gaps(high_gaps), high_levels, strict=True):
        require(nonzero < n, "a high level is one of the nonzeros")
        require(high_level + 2 <= VERBATIM, "a magnitude is at most 2^24")
        magnitudes[nonzero] = high_level + 2
    for position, magnitude in zip(after_gaps(gaps), magnitudes, strict=True):
        yield cell_at(walk, position, tile), -magnitude if signs.take(1) else magnitude


def read_adaptive(stream, n, tile, walk):
    """Yields the cell and the level of each nonzero."""
    only_ones = stream.raw(1)
    gap_code, level_code = Running(stream, limit=2**24), Running(stream, limit=2**24)
    sign_models = defaultdict(BitModel)
    row_votes, column_votes = [0] * tile.rows, [0] * tile.width
    position = -1
    for _ in range(n):
        position += gap_code.read() + 1
        cell = cell_at(walk, position, tile)
        magnitude = 1 if only_ones else level_code.read() + 1
        row, column = divmod(cell, tile.width)
        r, c = row_votes[row], column_votes[column]
        wrong = stream.bit(sign_models[min(abs(r), 2), min(abs(c), 2)])
        row_votes[row], column_votes[column] = vote(r, wrong), vote(c, wrong)
        yield cell, -magnitude if (r < 0) ^ (c < 0) ^ wrong else magnitude


def vote(v, wrong):
    return clamp(v + (-1 if (v < 0) ^ wrong else 1), -15, 15)
