"""Standing in for the mean at the heart of a strategy, whatever is built around it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def innermost(strategy: Any) -> Any:
    """Looks inside wrappers, such as those for differential privacy."""
    while hasattr(getattr(strategy, "strategy", None), "aggregate_evaluate"):
        strategy = strategy.strategy
    return strategy


@contextmanager
def spliced(strategy: Any, stand_in: type) -> Iterator[None]:
    """Puts `stand_in` between its base and the strategy's class, if that derives from it.

    FedAdam, say, calls `super().aggregate_train` for the mean, and Flower has no hook there. A
    strategy that never makes this call, as the robust ones, is not affected.
    """
    own: Any = type(strategy)
    if issubclass(own, stand_in.__bases__[0]):
        strategy.__class__ = _joined(own, stand_in)
    try:
        yield
    finally:
        strategy.__class__ = own


@functools.cache
def _joined(own: Any, stand_in: type) -> type:
    return type(own.__name__, (stand_in,) if issubclass(stand_in, own) else (own, stand_in), {})
