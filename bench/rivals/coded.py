"""What every codec in the benchmark gives back."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from shoestring._demo.network import Weights


class Coded(NamedTuple):
    """An encoded update: its size, and how to get it back."""

    nbytes: int
    decode: Callable[[], Weights]
    decodes_apart: bool = True  # if not, the work was done in encoding


Encode = Callable[[], Coded]


class Rival(NamedTuple):
    """A codec. `sweep` gives its settings for one update, from coarse to fine, ready to run."""

    name: str
    sweep: Callable[[Weights], Iterable[Encode]]
