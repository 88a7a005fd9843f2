"""A few values of a gradient, by which to tell later what has been done to it."""

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from shoestring._views import local

Rows: TypeAlias = npt.NDArray[np.float64]  # one for each probe

FIXED = 62  # positions are the same in every pass. Those of the two extremes follow.


class Probe:
    """Takes a gradient as DDP's bucket holds it, and the same values in host memory.

    Attributes:
        values: Of that gradient.
        is_blank: Whether it is all zeros. Most of its values may be, but then not the extremes.
    """

    def __init__(self, parameter: torch.Tensor, gradient: torch.Tensor, host: torch.Tensor) -> None:
        flat = host.numpy().ravel()
        extremes = [flat.argmax(), flat.argmin()]
        positions = np.append(_spread_over(flat.size), extremes)
        self._positions = torch.from_numpy(positions).to(parameter.device)
        # A bucket holds a gradient in the order of its parameter's memory.
        self._axes = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
        self.values, self.is_blank = gradient.take(self._positions), not flat[extremes].any()

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives the values at those positions of the parameter or its gradient."""
        return local(tensor).detach().permute(self._axes).take(self._positions)


def to_rows(probed: Sequence[torch.Tensor]) -> Rows:
    """Brings them to the host all at once."""
    stacked = torch.stack([values.to(probed[0].device) for values in probed])
    rows: Rows = stacked.cpu().double().numpy()
    return rows


def compare(before: Rows, after: Rows) -> tuple[Rows, Rows]:
    """Gives the factor that has made each row of the other, and the share of its norm that is left.

    The factor is NaN where there is none but 0, as after a mask or clipping by value. Both are NaN
    for a row that was all zeros.
    """
    with np.errstate(all="ignore"):
        energy, product = (before * before).sum(1), (before * after).sum(1)
        shares = np.where(energy > 0, np.sqrt((after * after).sum(1) / energy), np.nan)
        return np.where(abs(product) > 0.999 * shares * energy, product / energy, np.nan), shares


def holds_both(total: Rows, last: Rows, earlier: Rows) -> bool:
    """Says whether `total` is mostly a sum of the other two, with a fair part of the earlier."""
    with np.errstate(all="ignore"):
        unit = np.maximum(abs(last), abs(earlier)).max(1, keepdims=True)
        total, last, earlier = (
            np.nan_to_num(x / unit, posinf=0, neginf=0).ravel() for x in (total, last, earlier)
        )
    terms = np.stack([last, earlier], 1)
    factors = np.linalg.lstsq(terms, total, rcond=None)[0]
    is_explained = np.square(total - terms @ factors).sum() < np.square(total).sum() / 2
    return bool(is_explained and 4 * factors[1] / (factors[0] or 1) > 1)


@cache
def _spread_over(count: int) -> npt.NDArray[np.int64]:
    """Steps of the golden ratio fall in step with no row length."""
    return (np.arange(FIXED) * (5**0.5 - 1) / 2 % 1 * count).astype(np.int64)
