"""Carrying whole numbers through Flower's SecAgg+, which takes floats and gives their mean.

It scales each float by the reply's weight, cuts it off, and rounds it to a level. A float that lies
exactly on a level passes unchanged. All replies state one weight, so their mean gives the sum.
"""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

WORD_BYTES = 8  # that SecAgg+ sends for each value


class SecureSum(NamedTuple):
    """The settings of a `SecAggPlusWorkflow`, by their names there."""

    max_weight: float
    clipping_range: float
    quantization_range: int
    modulus_range: int

    @property
    def stated_weight(self) -> int:
        """The least `num_examples` that SecAgg+ does not round to nothing."""
        return math.ceil(self.max_weight / self.quantization_range)

    def max_word(self, senders: int) -> int:
        """Gives the largest word that is not cut off, and whose sums do not wrap around."""
        return min(self.quantization_range, (self.modulus_range - 1) // senders, 2**24)

    def to_floats(self, words: npt.NDArray[np.uint32]) -> npt.NDArray[np.float64]:
        """Gives the floats that SecAgg+ turns into these words."""
        return (words * self._step - self.clipping_range) / self._scale

    def to_sum(self, mean: npt.NDArray[np.float64], senders: int) -> npt.NDArray[np.int64]:
        """Gives the sum of the words, from the mean of so many senders' floats."""
        levels = (mean * self._scale + self.clipping_range) / self._step
        return np.rint(senders * levels).astype(np.int64)

    @property
    def _step(self) -> float:
        return 2 * self.clipping_range / self.quantization_range

    @property
    def _scale(self) -> float:
        levels = self.quantization_range
        return round(self.stated_weight / self.max_weight * levels) / levels
