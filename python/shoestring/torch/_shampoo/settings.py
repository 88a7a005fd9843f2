"""A parameter group's settings."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shoestring import Error
from shoestring._arguments import count, real

_CHOICES = {
    "method": ("shampoo", "soap_eigh", "soap_qr"),
    "grafting": ("adam", "rmsprop", "adagrad", "sgd", None),
    "decay": ("decoupled", "l2"),
}
_OF_THE_OPTIMIZER = {"block_limit", "min_axes", "even", "all_sides", "budget", "ratio"}


class Settings(NamedTuple):
    """They are read in each step, as a scheduler may have changed them."""

    lr: float
    beta1: float
    beta2: float
    beta3: float
    eps: float
    relative_eps: float
    weight_decay: float
    graft_beta2: float
    graft_eps: float
    momentum: float
    dampening: float
    frequency: int
    start: int
    method: str
    grafting: str | None
    decay: str
    nesterov: bool
    bias_correction: bool

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Settings":
        """Raises `Error` for one that makes no sense."""
        if misplaced := _OF_THE_OPTIMIZER & group.keys():
            raise Error(f"{min(misplaced)} is for the whole optimizer; a group cannot have its own")
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise Error(f"betas must be a pair of numbers, not {group['betas']!r}")
        given = dict(group, beta1=group["betas"][0], beta2=group["betas"][1])
        for name, fallback in (("beta3", "beta1"), ("start", "frequency")):
            given[name] = given[fallback] if given[name] is None else given[name]
        for name, choices in _CHOICES.items():
            if given[name] not in choices:
                raise Error(f"unknown {name} {given[name]!r}; choose from {choices}")
        for name, kind in cls.__annotations__.items():
            if kind in (float, int):
                given[name] = (real if kind is float else count)(name, given[name])
        settings = cls(*(given[name] for name in cls._fields))
        settings._check_ranges()
        return settings

    @property
    def arrays(self) -> list[str]:
        """The parts of a block's state that have its shape."""
        needs = {
            "mean": self.beta1 > 0,
            "graft_square": self.grafting not in ("sgd", None),
            "rotated_square": self.method != "shampoo",
            "momentum": self.momentum > 0,
        }
        return [name for name, is_needed in needs.items() if is_needed]

    def _check_ranges(self) -> None:
        rules: list[tuple[str, Callable[[float], bool], str]] = [
            ("lr relative_eps weight_decay", lambda x: 0 <= x < math.inf, "finite, from 0"),
            ("eps graft_eps", lambda x: 0 < x < math.inf, "finite and above 0"),
            ("beta1 beta3 graft_beta2 momentum dampening", lambda x: 0 <= x < 1, "in [0, 1)"),
            ("beta2", lambda x: 0 < x <= 1, "in (0, 1]"),
            ("frequency", lambda x: x >= 1, "at least 1"),
            ("start", lambda x: x >= self.frequency, "at least the frequency"),
        ]
        for names, holds, rule in rules:
            for name in names.split():
                if not holds(value := getattr(self, name)):
                    raise Error(f"{name} must be {rule}, not {value}")
