"""shoestring itself, on one thread."""

from collections.abc import Iterator
from functools import partial

import shoestring
from rivals.coded import Coded, Encode
from shoestring._arguments import Effort
from shoestring._demo.network import Weights

_PAGE = 1024  # in float32 values


def encode(update: Weights, ratio: float, effort: Effort, threads: int = 1) -> Coded:
    """Packs with no base."""
    data = shoestring.pack(update, ratio=ratio, effort=effort, threads=threads)
    return Coded(len(data), partial(unpack, data))


def unpack(data: bytes, base: Weights | None = None) -> Weights:
    """Writes to every page of the result too, since pages of zeros are not mapped until then."""
    arrays: Weights = shoestring.unpack(data, base, threads=1)
    for array in arrays.values():
        array.ravel()[::_PAGE] += 0
    return arrays


def sweep(update: Weights, effort: Effort) -> Iterator[Encode]:
    """Takes four caps to a decade, from 10,000x or from 400 bytes."""
    nbytes = sum(array.nbytes for array in update.values())
    ratios = (10 ** (quarters / 4) for quarters in range(16, 0, -1))
    return (partial(encode, update, ratio, effort) for ratio in ratios if nbytes / ratio >= 400)
