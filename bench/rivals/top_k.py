"""Each tensor's largest values by `torch.topk`, as 32-bit indices and bfloat16."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from rivals.coded import Coded, Encode
from shoestring._demo.network import Weights


def encode(update: Weights, share: float) -> Coded:
    """Keeps `share` of the values."""
    kept = {}
    for name, array in update.items():
        flat = torch.from_numpy(array).flatten()
        indices = flat.abs().topk(math.ceil(share * len(flat)), sorted=False).indices
        kept[name] = (indices.int(), flat[indices].bfloat16())

    def decode() -> Weights:
        return {
            name: torch.zeros(update[name].size)
            .scatter_(0, indices.long(), values.float())
            .view(update[name].shape)
            .numpy()
            for name, (indices, values) in kept.items()
        }

    return Coded(sum(part.nbytes for pair in kept.values() for part in pair), decode)


def sweep(update: Weights) -> Iterator[Encode]:
    """Takes four shares to a decade, among them the one that gives 100x."""
    return (partial(encode, update, 10 ** (-quarters / 4) / 1.5) for quarters in range(14, -1, -1))
