"""The core's arithmetic on whole tensors, for the modules that talk to frameworks."""

from collections.abc import Sequence
from typing import Any

from shoestring import _core
from shoestring._arguments import thread_count
from shoestring._arrays import Arrays, Destination, base_to_core, named_items, to_core


def distance(tensors: Arrays, others: Arrays | None = None) -> float:
    """Gives the Euclidean distance from the float tensors to their namesakes, or else to zero.

    Values that are not finite on either side do not count. The two sides may differ in dtype.
    """
    theirs = None if others is None else base_to_core(others)
    return _core.distance(to_core(tensors, dense=True), theirs, thread_count(None))


def average(arrays: Sequence[Any], weights: Sequence[float] | None = None) -> Any:
    """Gives the weighted mean of like arrays, in their own dtype and framework.

    Integers are rounded to nearest, ties to even. A value that is not finite is left out; where
    all are, the first array's stays. Weights are above 0, and equal by default.
    """
    shares = [1.0] * len(arrays) if weights is None else [float(weight) for weight in weights]
    return Destination(arrays, None)(_core.average(to_core(arrays, dense=True), shares))[0]


def default_roles(tensors: Arrays) -> dict[str, str]:
    """Gives each tensor's role if `roles=` leaves it out. A list's names are its positions."""
    names = (name for name, _ in named_items(tensors, "tensors"))
    return dict(zip(names, _core.default_roles(to_core(tensors)), strict=True))
