"""The user's budgets, which may differ from node to node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from shoestring import Error
from shoestring._arguments import to_budget
from shoestring._core import Budget

NodeId: TypeAlias = int | str  # in the legacy API, a client's `cid`
Setting: TypeAlias = float | str | Callable[[Any], float | str | None] | None


@dataclass(frozen=True)
class LinkBudget:
    """The user's settings for one direction. Each is a value, or a function of a node's id."""

    name: str  # "uplink" or "downlink", as the user's arguments start
    ratio: Setting
    max_bytes: Setting

    def __post_init__(self) -> None:
        self._to_budget(*(None if callable(s) else s for s in (self.ratio, self.max_bytes)))

    @property
    def is_set(self) -> bool:
        """Whether the user has given a budget."""
        return self.ratio is not None or self.max_bytes is not None

    def for_node(self, node: NodeId) -> Budget:
        """Gives a node's budget, calling the settings that are functions."""
        settings = (self.ratio, self.max_bytes)
        return self._to_budget(*(s(node) if callable(s) else s for s in settings))

    def _to_budget(self, ratio: Any, max_bytes: Any) -> Budget:
        if ratio is not None and max_bytes is not None:
            raise Error(f"give {self.name}_ratio or {self.name}_bytes, not both")
        try:
            return to_budget(ratio=ratio, max_bytes=max_bytes)
        except Error as error:
            raise Error(f"{self.name}_{'bytes' if ratio is None else 'ratio'}: {error}") from None
