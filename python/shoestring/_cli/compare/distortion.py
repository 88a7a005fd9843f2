"""How far decoded tensors lie from the true ones."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy.typing as npt

from shoestring._numerics import distance

Array = npt.NDArray[Any]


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
    """Measures one tensor. It leaves out values that are not finite, which travel exactly."""
    signal = distance([wanted], None if base is None else [base])
    return Distortion(signal, distance([wanted], [found]))


def combined(parts: Iterable[Distortion]) -> Distortion:
    """Gives the distortion of all tensors as one."""
    signals, noises = zip(Distortion(0, 0), *parts, strict=True)
    return Distortion(math.hypot(*signals), math.hypot(*noises))
