"""Top-k within the chunks of a tensor, as SparseLoCo and DeMo take it."""

import math
from collections.abc import Sequence

import torch

_SIDE = 64


class Chunks:
    """Cuts a matrix into squares of 64 by 64, and a vector into runs of 64.

    An axis that 64 does not divide is cut by its largest smaller divisor.
    """

    def __init__(self, shape: Sequence[int], kept_share: float) -> None:
        self._shape = shape
        self._rows, self._columns = (shape[0], math.prod(shape[1:])) if shape[1:] else (1, shape[0])
        self.height, self.width = (
            max(side for side in range(1, _SIDE + 1) if length % side == 0)
            for length in (self._rows, self._columns)
        )
        size = self.height * self.width
        self._kept, count = max(round(kept_share * size), 1), math.prod(shape) // size
        self.values_kept = count * self._kept
        self.index_bits = count * math.log2(math.comb(size, self._kept))  # under an ideal code

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a stack of chunks."""
        grid = tensor.reshape(-1, self.height, self._columns // self.width, self.width)
        return grid.transpose(1, 2).contiguous().view(-1, self.height, self.width)

    def join(self, chunks: torch.Tensor) -> torch.Tensor:
        """The inverse of `cut`."""
        grid = chunks.view(self._rows // self.height, -1, self.height, self.width)
        return grid.transpose(1, 2).reshape(self._shape)

    def largest(self, chunks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the places that are kept in each chunk, and the values there."""
        places = chunks.flatten(1).abs().topk(self._kept, sorted=False).indices
        return places, chunks.flatten(1).gather(1, places)


def mean_over_senders(
    packets: Sequence[tuple[torch.Tensor, torch.Tensor]], like: torch.Tensor
) -> torch.Tensor:
    """Divides each value's sum by the number of ranks that have sent it."""
    places, values = (torch.cat(parts, 1) for parts in zip(*packets, strict=True))
    senders = torch.zeros_like(like).flatten(1).scatter_add_(1, places, torch.ones_like(values))
    shares = values / senders.gather(1, places)
    return senders.zero_().scatter_add_(1, places, shares).view_as(like)
