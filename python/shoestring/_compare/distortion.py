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
    return Distortion(_distance(wanted, origin), _distance(wanted, found))


def combined(parts: Iterable[Distortion]) -> Distortion:
    """Gives the distortion of all tensors as one."""
    signals, noises = zip(Distortion(0, 0), *parts, strict=True)
    return Distortion(math.hypot(*signals), math.hypot(*noises))


def _distance(one: Array, other: Array) -> float:
    lengths = []
    for first, second in zip(_chunks(one), _chunks(other), strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.nan_to_num(np.abs(first - second), copy=False, posinf=0)
        if peak := float(gaps.max()):
            lengths.append(peak * math.sqrt(np.square(gaps / peak).sum()))
    return math.hypot(*lengths)


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return (flat[start : start + _CHUNK].astype(wide) for start in range(0, flat.size, _CHUNK))
