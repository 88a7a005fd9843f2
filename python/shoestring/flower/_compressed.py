"""The server's side in Flower: a wrapper that passes for the strategy inside it."""

from types import MethodType
from typing import Any

from flwr.server.strategy import Strategy as LegacyStrategy

from shoestring import Error
from shoestring._arguments import Effort, Roles
from shoestring.flower._legacy.hooks import LegacyHooks
from shoestring.flower._server.state import Link, ServerState, Setting


class Compressed:
    """Sends a strategy's models as packets, and hands it the replies as plain arrays.

    It has all of the strategy's attributes and passes its `isinstance` checks. Each budget is a
    number, or a function from a node's id to one. A direction with no budget is bit-exact.

    Args:
        strategy: Any of Flower's, of the message API or the legacy one, or of FL4Health's.
        uplink_ratio: A reply takes at most its arrays' bytes over this.
        uplink_bytes: A reply takes at most this.
        downlink_ratio: Likewise for each round's patch to the model.
        downlink_bytes: Likewise.
        effort: As in `shoestring.pack`.
        roles: As in `shoestring.pack`. "gradient" says that replies are updates and not models.
    """

    def __init__(
        self,
        strategy: Any,
        *,
        uplink_ratio: Setting = None,
        uplink_bytes: Setting = None,
        downlink_ratio: Setting = None,
        downlink_bytes: Setting = None,
        effort: Effort = "best",
        roles: Roles | None = None,
    ) -> None:
        uplink = Link("uplink", uplink_ratio, uplink_bytes)
        hub = ServerState(uplink, Link("downlink", downlink_ratio, downlink_bytes), effort, roles)
        hooks = _hooks_for(strategy, hub, self)
        # The strategy's methods run on this object, so these names must not be among its own.
        vars(self).update(_shoestring_strategy=strategy, _shoestring_hooks=hooks)

    # FL4Health's servers insist on their own strategies' classes.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._shoestring_strategy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_shoestring_"):  # A copy is asked for things before it is filled.
            raise AttributeError(name)
        attribute = getattr(self._shoestring_strategy, name)
        if self._is_hook(name):
            return getattr(self._shoestring_hooks, name)
        is_method = isinstance(attribute, MethodType) and not name.startswith("__")
        if is_method and attribute.__self__ is self._shoestring_strategy:
            return MethodType(attribute.__func__, self)  # A loop of its own must reach the hooks.
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_hook(name):
            vars(self)[name] = value
        else:
            setattr(self._shoestring_strategy, name, value)

    def __repr__(self) -> str:
        return f"Compressed({self._shoestring_strategy!r})"

    def _is_hook(self, name: str) -> bool:
        return not name.startswith("_") and hasattr(self._shoestring_hooks, name)


def _hooks_for(strategy: Any, hub: ServerState, wrapper: Compressed) -> Any:
    if issubclass(type(strategy), Compressed):
        raise Error("this strategy is already Compressed")
    if isinstance(strategy, LegacyStrategy):
        return LegacyHooks(strategy, hub)
    if isinstance(strategy, type) or not hasattr(strategy, "configure_train"):
        raise Error(f"expected an instance of a Flower strategy, not {strategy!r:.80}")
    from shoestring.flower._server.message_api.hooks import (
        MessageHooks,  # FL4Health's Flower has no such API.
    )

    return MessageHooks(strategy, hub, wrapper)
