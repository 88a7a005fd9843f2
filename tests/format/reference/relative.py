"""Codec 3: strides through the floating-point numbers in their order."""

import ml_dtypes
import numpy as np

from .codes import clamp
from .errors import require
from .streams import BitModel, NumberModel
from .tensors import words_of
from .tiles import streams


def decode(payload, target):
    target.require_floats()
    values = target.base.copy()
    words = words_of(values)
    sign = 2 ** (8 * values.itemsize - 1)
    highest = words_of(np.array([ml_dtypes.finfo(values.dtype).max], values.dtype)).item()
    lowest = 0 if target.nonnegative else -highest
    for tile, stream in streams(payload, target.layout):
        moves = read_moves(stream, tile.count) if stream else [0] * tile.count
        for place, move in zip(tile.places, moves, strict=True):
            word = int(words[place])
            rank = clamp((sign - word if word & sign else word) + move, lowest, highest)
            words[place] = sign - rank if rank < 0 else rank
    return values


def read_moves(stream, count):
    shift = stream.raw(6)
    stride_model, down_model = NumberModel(), BitModel()
    moves = []
    for _ in range(count):
        move = stream.number(stride_model) << shift
        require(move < 2**64, "a move is below 2^64")
        moves.append(-move if move and stream.bit(down_model) else move)
    return moves
