"""The classes of a tile's rows and columns, and of a factor's lines."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .errors import require
from .streams import BitModel, Bits, NumberModel


class Classes(NamedTuple):
    scores: list  # of each class
    lines: np.ndarray  # the class of each line

    @property
    def line_scores(self):
        return np.array(self.scores)[self.lines]


def read_classes(stream, count, *, adaptive):
    k = stream.number() + 1
    require(k <= 16, "there are at most 16 classes")
    scores, rise_model = [0], NumberModel()
    for _ in range(k - 1):
        scores.append(scores[-1] + stream.number(rise_model))
    require(scores[-1] <= 100, "a score is at most 100")
    if k == 1:
        return Classes(scores, np.zeros(count, int))
    read = read_by_halving if adaptive else read_by_prefix_code
    return Classes(scores, np.array(read(stream, k, count)))


def read_by_halving(stream, k, count):
    models, lines = defaultdict(BitModel), [0, 0]
    for _ in range(count):
        low, high = 0, k
        while high - low > 1:
            split = (low + high) // 2
            a = sum(line >= split for line in lines[-2:])
            low, high = (split, high) if stream.bit(models[split, a]) else (low, split)
        lines.append(low)
    return lines[2:]


def read_by_prefix_code(stream, k, count):
    lengths = [stream.raw(3) + 1 for _ in range(k)]
    require(sum(256 >> length for length in lengths) == 256, "a prefix code is complete")
    codes, used = {}, 0
    for length, class_ in sorted(zip(lengths, range(k), strict=True)):
        codes[f"{used:08b}"[:length]] = class_
        used += 256 >> length
    bits, lines = Bits(stream.section()), []
    for _ in range(count):
        code = ""
        while code not in codes:
            code += str(bits.take(1))
        lines.append(codes[code])
    bits.finish()
    return lines
