"""The largest values of the whole update by `torch.topk`, as 32-bit indices and bfloat16."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from rivals.coded import Coded, Encode
from shoestring._demo.network import Weights


def encode(update: Weights, share: float) -> Coded:
    """Keeps `share` of the values."""
    flat = torch.cat([torch.from_numpy(array).flatten() for array in update.values()])
    found = flat.abs().topk(math.ceil(share * len(flat)), sorted=False).indices
    indices, values = found.int(), flat[found].bfloat16()

    def decode() -> Weights:
        sizes = [array.size for array in update.values()]
        parts = torch.zeros(sum(sizes)).scatter_(0, indices.long(), values.float()).split(sizes)
        return {
            k: part.view(update[k].shape).numpy() for k, part in zip(update, parts, strict=True)
        }

    return Coded(indices.nbytes + values.nbytes, decode)


def sweep(update: Weights) -> Iterator[Encode]:
    """Takes four shares to a decade, among them the one that gives 100x."""
    return (partial(encode, update, 10 ** (-quarters / 4) / 1.5) for quarters in range(14, -1, -1))
