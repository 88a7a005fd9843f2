"""One update."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from shoestring._checkpoint.model.reading import read_model
from shoestring._demo.network import Weights


@dataclass(frozen=True)
class Update:
    """A float32 model after and before some training."""

    name: str
    new: Weights
    old: Weights

    @cached_property
    def difference(self) -> Weights:
        """What every codec is given: the tensors of two axes or more, since PowerSGD and NNCodec
        treat the few other values apart."""
        return {name: x - self.old[name] for name, x in self.new.items() if x.ndim >= 2}

    @property
    def nbytes(self) -> int:
        """The size of the whole model."""
        return size_of(self.new)


def size_of(weights: Weights) -> int:
    """Gives the bytes of all tensors."""
    return sum(array.nbytes for array in weights.values())


def read(model: Path, base: Path | None) -> Update:
    """Gives the float32 tensors of two files, or of one that holds a difference."""

    def load(path: Path) -> Weights:
        arrays = read_model(path)
        return {name: array.copy() for name, array in arrays.items() if array.dtype == np.float32}

    new = load(model)
    old = load(base) if base else {name: np.zeros_like(array) for name, array in new.items()}
    return Update(model.stem, new, old)
