"""A few values of a gradient, by which to tell later what has been done to it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import numpy.typing as npt
import torch

_SPREAD = 62  # positions, beside those of the largest and the smallest value


class Probe:
    """Takes a gradient as DDP's bucket holds it, and the same values in host memory."""

    def __init__(self, parameter: torch.Tensor, gradient: torch.Tensor, host: torch.Tensor) -> None:
        flat = host.numpy().ravel()
        # Most values may be zero, but the extremes are not unless all are.
        positions = np.append(_spread_over(flat.size), [flat.argmax(), flat.argmin()])
        self._positions = torch.from_numpy(positions).to(parameter.device)
        # A bucket holds a gradient in the order of its parameter's memory.
        self._axes = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
        self.values = gradient.take(self._positions)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives the values at those positions of the parameter or its gradient."""
        return tensor.detach().permute(self._axes).take(self._positions)


def measure_gains(
    befores: Sequence[torch.Tensor], afters: Sequence[torch.Tensor]
) -> npt.NDArray[np.float64]:
    """Gives the factor by which each probe's values have been multiplied, or NaN if they were 0.

    Where no factor explains the change, as after clipping by value or adding noise, it gives the
    share of the norm that is left, and at most 1.
    """
    device = befores[0].device
    both = torch.stack([values.to(device) for values in (*befores, *afters)]).cpu().double()
    before, after = both.numpy().reshape(2, len(befores), -1)
    with np.errstate(all="ignore"):
        energy, product = (before * before).sum(1), (before * after).sum(1)
        share = np.sqrt((after * after).sum(1) / energy)
        is_scaled = abs(product) > 0.999 * share * energy
        gains = np.where(is_scaled, product / energy, np.fmin(share, 1))
    return np.where(energy > 0, gains, np.nan)


@cache
def _spread_over(count: int) -> npt.NDArray[np.int64]:
    """Steps of the golden ratio fall in step with no row length."""
    return (np.arange(_SPREAD) * (5**0.5 - 1) / 2 % 1 * count).astype(np.int64)
