"""The wrapper that puts the server's side around a strategy of either API."""

from types import MethodType
from typing import Any

from flwr.server.strategy import Strategy as LegacyStrategy

from shoestring import Error
from shoestring._arguments import Effort, Roles
from shoestring._arrays import Arrays
from shoestring.flower._legacy.hooks import LegacyHooks
from shoestring.flower._server.budgets import LinkBudget, Setting
from shoestring.flower._server.state import ServerState
from shoestring.flower._server.summation import Summation
from shoestring.flower._wire.protocol import NEEDS_SECAGG


class Compressed:
    """Wraps a Flower strategy, so that models travel as packets in both directions.

    The strategy still sees plain arrays. The wrapper has all of its attributes, and passes its
    `isinstance` checks. Nodes need `compression_mod` or `CompressedClient`.

    Give each direction at most one budget: a number, or a function from a node's id to a number.
    A direction with no budget is bit-exact.

    Args:
        strategy: Any of Flower's, of the message API or the legacy one, or any of FL4Health's.
        uplink_ratio: Each reply takes at most the bytes of its arrays divided by this.
        uplink_bytes: Each reply takes at most this many bytes.
        downlink_ratio: Each round's patch takes at most the bytes of the model divided by this. So
            does a whole copy, for a node that holds no model, unless that would spoil its training.
        downlink_bytes: The same, as a number of bytes.
        base: A state dict or a list that the nodes hold already, such as a pretrained model. Copies
            are then differences from it. Give each node the same, through `compression_mod`.
        summable: Set it under Flower's `SecAggPlusWorkflow`. Replies can then be added up while
            they are masked. The uplink's budget must be one number, and its ratio is against what
            SecAgg+ alone sends.
        effort: "best" also looks for low-rank structure, and "fast" is several times quicker.
        roles: One role for all tensors, or roles by name, as for `shoestring.pack`. The role
            "gradient" says that replies hold updates in place of models.

    Raises:
        Error: A setting is not valid, or `strategy` is no strategy or is already wrapped.

    Examples:
        >>> from flwr.serverapp.strategy import FedAvg
        >>> from shoestring.flower import Compressed
        >>> strategy = Compressed(FedAvg(fraction_train=0.5), uplink_ratio=300, downlink_ratio=100)
        >>> isinstance(strategy, FedAvg), strategy.fraction_train
        (True, 0.5)

        A budget may differ from node to node.

        >>> slow_nodes = {17, 42}
        >>> strategy = Compressed(
        ...     FedAvg(), uplink_bytes=lambda node: 20_000 if node in slow_nodes else 200_000
        ... )
    """

    def __init__(
        self,
        strategy: Any,
        *,
        uplink_ratio: Setting = None,
        uplink_bytes: Setting = None,
        downlink_ratio: Setting = None,
        downlink_bytes: Setting = None,
        base: Arrays | None = None,
        summable: bool = False,
        effort: Effort = "best",
        roles: Roles | None = None,
    ) -> None:
        uplink = LinkBudget("uplink", uplink_ratio, uplink_bytes)
        downlink = LinkBudget("downlink", downlink_ratio, downlink_bytes)
        if summable and (callable(uplink_ratio) or callable(uplink_bytes)):
            raise Error(
                "summable replies all have one size, so the uplink's budget must be a number"
            )
        summation = Summation(uplink.for_node(0)) if summable else None
        state = ServerState(uplink, downlink, effort, roles, base)
        hooks = _make_hooks(strategy, state, summation, self)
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


def _make_hooks(
    strategy: Any, state: ServerState, summation: Summation | None, wrapper: Compressed
) -> Any:
    if issubclass(type(strategy), Compressed):
        raise Error("this strategy is already Compressed")
    if isinstance(strategy, LegacyStrategy):
        return LegacyHooks(strategy, state, summation)
    if isinstance(strategy, type) or not hasattr(strategy, "configure_train"):
        raise Error(f"expected an instance of a Flower strategy, not {strategy!r:.80}")
    if summation is not None:
        raise Error(NEEDS_SECAGG)
    from shoestring.flower._server.message_api.hooks import (
        MessageHooks,  # FL4Health's Flower has no such API.
    )

    return MessageHooks(strategy, state, wrapper)
