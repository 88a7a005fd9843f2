"""What a payload is decoded for, and how lossy codecs round their values."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from .errors import Unspecified, require
from .tensors import Layout, is_float


class Target(NamedTuple):
    layout: Layout
    base: np.ndarray  # its values, or zeros
    has_base: bool
    nonnegative: bool

    def require_floats(self):
        require(is_float(self.base.dtype), "the codec is for floating-point values")


def finite(values):
    with np.errstate(invalid="ignore"):
        require(np.isfinite(values).all(), "arithmetic is on finite numbers", Unspecified)
    return values


def add_steps(base, y, step, nonnegative):
    """Steps 2 to 5 of Values. A `y` of 0 is level 0."""
    is_double = base.dtype == np.float64
    work = np.float64 if is_double or not 2.0**-120 <= step <= 2.0**120 else np.float32
    highest = work(ml_dtypes.finfo(base.dtype).max)
    lowest = work(0) if nonnegative else -highest
    with np.errstate(all="ignore"):
        start = finite(base).astype(work)
        total = np.where(y == 0, start, start + y.astype(work) * work(step))
        total = np.where(total > highest, highest, np.where(total < lowest, lowest, total))
        return total if is_double else total.astype(np.float32).astype(base.dtype)


def level_zero(base, nonnegative):
    return add_steps(base, np.zeros(len(base)), 1, nonnegative)
