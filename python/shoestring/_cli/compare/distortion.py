"""How far decoded tensors lie from the true ones."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_CHUNK = 1 << 18


class Distortion(NamedTuple):
    """Euclidean lengths, which unlike their squares stay within float64."""

    signal: float  # of the difference from the base
    noise: float

    @property
    def snr(self) -> float:
        """In dB, and infinite if there is no error."""
        if self.noise == 0:
            return math.inf
        return 20 * (math.log10(self.signal) - math.log10(self.noise)) if self.signal else -math.inf


def distortion_of(wanted: Array, found: Array, base: Array | None) -> Distortion:
    """Leaves out values that are not finite, which travel exactly."""
    origin = np.broadcast_to(np.zeros((), wanted.dtype), wanted.shape) if base is None else base
    return Distortion(distance(wanted, origin), distance(wanted, found))


def combined(parts: Iterable[Distortion]) -> Distortion:
    """Gives the distortion of all tensors as one."""
    signals, noises = zip(Distortion(0, 0), *parts, strict=True)
    return Distortion(math.hypot(*signals), math.hypot(*noises))


def distance(one: Array, other: Array) -> float:
    """Gives the Euclidean distance over the values that are finite in both."""
    with np.errstate(invalid="ignore", over="ignore"):
        pairs = zip(_chunks(one), _chunks(other), strict=True)
        return math.hypot(*(_length(first - second) for first, second in pairs))


def _length(gaps: Array) -> float:
    if 1e-200 < (square := np.vdot(gaps, gaps).real) < math.inf:
        return math.sqrt(square)
    gaps = np.nan_to_num(np.abs(gaps), copy=False, posinf=0)
    peak = float(gaps.max())
    return peak * math.sqrt(np.square(gaps / peak).sum()) if peak else 0.0


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return (flat[start : start + _CHUNK].astype(wide) for start in range(0, flat.size, _CHUNK))
