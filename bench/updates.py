"""Real updates to measure on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import shoestring
from shoestring._cli.models import read_model
from shoestring._demo import fashion_mnist, federated, network
from shoestring._demo.network import Weights

WIDTHS = [784, 2048, 2048, 2048, 2048, 2048, 10]
WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Update:
    """A model after and before some training."""

    new: Weights
    old: Weights

    @cached_property
    def difference(self) -> Weights:
        """What every codec is given."""
        return {name: array - self.old[name] for name, array in self.new.items()}

    @property
    def nbytes(self) -> int:
        """Its size as float32."""
        return sum(array.nbytes for array in self.new.values())


def train() -> Update:
    """Gives one round of the demo's local training, on a perceptron of 74 MB."""
    examples, _ = fashion_mnist.load(fashion_mnist.find(announce=print))
    random = np.random.default_rng(0)
    everything = np.arange(len(examples.labels))
    old = new = network.initialise(WIDTHS, random)
    for _ in range(WARM_UP_ROUNDS + 1):
        old, new = new, federated.train_locally(new, examples, everything, random)
    return Update(new, old)


def read(model: Path, base: Path | None) -> Update:
    """Gives the float32 tensors of two files, or of one that holds a difference."""

    def load(path: Path) -> Weights:
        arrays = shoestring.unpack(shoestring.pack(read_model(path).tensors))
        return {name: array for name, array in arrays.items() if array.dtype == np.float32}

    new = load(model)
    return Update(new, load(base) if base else {name: 0 * array for name, array in new.items()})
