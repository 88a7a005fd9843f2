"""Telling, from a few numbers for each tensor, whether the ranks hold the same values."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import numpy.typing as npt
import torch

_WIDTH = 1024  # values that a device folds into one
_TOLERANCE = 1e-4  # as a share of a tensor's norm. Ranks that clip alike may round differently.
_NUMBERS = 3  # for each tensor


def sketch_of(tensors: Sequence[torch.Tensor]) -> bytes:
    """Gives each tensor's norm, roughly, and its projections on two fixed random directions.

    It reads each value once, and waits for the device once.
    """
    if not tensors:
        return b""
    pieces, starts, length = [], [], 0
    for tensor in tensors:
        values = tensor.detach().reshape(-1)
        whole = len(values) - len(values) % _WIDTH
        weights = _folding(values.device, values.dtype)
        pieces.append(values[whole:] if len(values) else values.new_zeros(1))
        if whole:
            pieces.append(values[:whole].view(-1, _WIDTH).mv(weights))
        starts.append(length)
        length += max(len(values) - whole + whole // _WIDTH, 1)
    folded = torch.cat(pieces).cpu().double().numpy()
    with np.errstate(all="ignore"):
        sums = [np.add.reduceat(folded * row, starts) for row in (folded, *_directions(length))]
        return np.stack([np.sqrt(sums[0]), *sums[1:]], 1).astype("<f4").tobytes()


def first_difference(
    sketches: Sequence[bytes], tensors: Sequence[torch.Tensor]
) -> tuple[int, int] | None:
    """Takes all ranks' sketches. Gives a tensor's place and a rank that differs from the first."""
    if len(set(sketches)) == 1:
        return None
    numbers = np.stack([np.frombuffer(own, "<f4").reshape(-1, _NUMBERS) for own in sketches])
    shares = np.array([max(_TOLERANCE, 2 * torch.finfo(t.dtype).eps) for t in tensors])
    is_finite = np.isfinite(numbers).all(2)
    with np.errstate(all="ignore"):
        is_far = np.abs(numbers - numbers[0]).max(2) > shares * numbers[0, :, 0]
    differs = np.where(is_finite & is_finite[0], is_far, is_finite != is_finite[0])
    places, ranks = differs.T.nonzero()
    return (int(places[0]), int(ranks[0])) if len(places) else None


@lru_cache(8)
def _folding(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    weights = np.random.RandomState(0).standard_normal(_WIDTH) / _WIDTH**0.5
    return torch.from_numpy(weights).to(device, dtype)


@lru_cache(4)
def _directions(length: int) -> npt.NDArray[np.float32]:
    return np.random.RandomState(1).standard_normal((_NUMBERS - 1, length)).astype(np.float32)
