"""How a tensor is cut into tiles, and a payload into their streams."""

from typing import NamedTuple

import numpy as np

from .errors import require
from .fields import Fields
from .streams import Stream
from .tensors import varint


def ceil_div(a, b):
    return -(-a // b)


class Tile(NamedTuple):
    rows: int
    width: int
    places: np.ndarray  # of its values among the tensor's

    @property
    def count(self):
        return len(self.places)


class Grid(NamedTuple):
    count: int
    rows: int = 0
    columns: int = 0
    tile_rows: int = 1
    tile_width: int = 1

    @property
    def tile_count(self):
        return ceil_div(self.rows, self.tile_rows) * ceil_div(self.columns, self.tile_width)

    def tiles(self):
        for top in range(0, self.rows, self.tile_rows):
            for left in range(0, self.columns, self.tile_width):
                down = np.arange(top, min(top + self.tile_rows, self.rows))
                across = np.arange(left, min(left + self.tile_width, self.columns))
                cells = np.add.outer(down * self.columns, across).ravel()
                yield Tile(len(down), len(across), cells[cells < self.count])


def grid(layout):
    n, columns, short, r = layout.count, 1, 0, 1
    if n == 0:
        return Grid(0)
    for length in layout.shape:
        r *= length
        if r > 1 and min(r, n // r) > 4 * short:
            columns, short = n // r, min(r, n // r)
    if columns == 1:
        columns = 256
    columns = min(columns * ceil_div(64, columns), n)
    rows = ceil_div(n, columns)
    tile_width = ceil_div(columns, ceil_div(columns, 2048))
    tile_rows = ceil_div(rows, ceil_div(rows, 2**20 // tile_width))
    return Grid(n, rows, columns, tile_rows, tile_width)


def join(tiles):
    """The payload that holds these tiles."""
    return b"".join(varint(len(tile)) + tile for tile in tiles[:-1]) + tiles[-1]


def streams(payload, layout):
    """Yields each tile with its stream, or with None if it is empty.

    The caller must read a stream to its end before it asks for the next.
    """
    require(layout.count or not payload, "a tensor with no values has an empty payload")
    tiles, fields = list(grid(layout).tiles()), Fields(payload)
    for tile in tiles:
        data = fields.sized() if payload and tile is not tiles[-1] else fields.rest()
        if data:
            with Stream(data) as stream:
                yield tile, stream
        else:
            yield tile, None
