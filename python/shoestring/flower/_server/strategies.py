"""What can be told about a strategy from outside, and a view through which to run its methods."""

from collections.abc import Iterable, Mapping
from typing import Any

_NOISE = ("noise_multiplier", "weight_noise_multiplier")  # Flower's attribute, and FL4Health's


class StrategyView:
    """Passes for a strategy, but has the given `overrides` in place of some of its attributes.

    One of Flower's methods can be called with a view as `self`. It then reads and writes the
    strategy's own state, while the strategy keeps its class and all its methods.
    """

    def __init__(self, strategy: Any, /, **overrides: Any) -> None:
        vars(self).update(overrides, _viewed_strategy=strategy)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `super()` goes by this.
        return type(self._viewed_strategy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed_strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed_strategy, name, value)


def find_definers(strategy: Any, method: str) -> list[type]:
    """Gives the strategy's classes that define the method, in the order of `super()`.

    It gives none if the method was set on the object itself.
    """
    if method in vars(strategy):
        return []
    return [kind for kind in type(strategy).__mro__ if method in vars(kind)]


def unwrap(strategy: Any) -> Any:
    """Gives the strategy inside any wrappers, such as those for differential privacy."""
    while hasattr(getattr(strategy, "strategy", None), "aggregate_evaluate"):
        strategy = strategy.strategy
    return strategy


def is_private(strategy: Any, configs: Iterable[Mapping[str, Any]]) -> bool:
    """Whether the strategy, or one that it holds, adds noise or has nodes clip their updates.

    A "clipping_norm" in the config alone does not tell, as an app may have its own for gradients.
    """
    layers = [strategy]
    for layer in layers:  # It grows by the strategies that a layer holds, under any name.
        held = vars(layer).values()
        layers += [s for s in held if hasattr(s, "aggregate_evaluate") and s not in layers]
    if any(hasattr(layer, name) for layer in layers for name in _NOISE):
        return True
    own = [getattr(layer, "clipping_norm", None) for layer in layers]
    norms = (config.get("clipping_norm") for config in configs)
    return any(isinstance(norm, int | float) and norm in own for norm in norms)
