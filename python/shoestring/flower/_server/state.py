"""What the server knows of its nodes from round to round, in either of Flower's APIs."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from flwr.common import Array

from shoestring import Error, Sender, fingerprint
from shoestring._arguments import Effort, Roles, role_names, size
from shoestring._views import is_extension
from shoestring.flower._server.downlink import Budget, DownlinkStream
from shoestring.flower._wire.headers import REPLICAS
from shoestring.flower._wire.model_arrays import Form, ModelArrays
from shoestring.flower._wire.records import Tensors, to_array, view_of

NodeId: TypeAlias = int | str  # the legacy API's is a client's `cid`
Setting: TypeAlias = float | str | Callable[[Any], float | str | None] | None


@dataclass(frozen=True)
class Link:
    """The user's settings for one direction."""

    name: str
    ratio: Setting
    max_bytes: Setting

    def __post_init__(self) -> None:
        self._checked(*(None if callable(s) else s for s in (self.ratio, self.max_bytes)))

    @property
    def is_set(self) -> bool:
        """Whether the user has given a budget."""
        return self.ratio is not None or self.max_bytes is not None

    def budget(self, node: NodeId) -> Budget:
        """Asks the settings that are functions."""
        return self._checked(*(s(node) if callable(s) else s for s in (self.ratio, self.max_bytes)))

    def _checked(self, ratio: Any, max_bytes: Any) -> Budget:
        if ratio is not None and max_bytes is not None:
            raise Error(f"give {self.name}_ratio or {self.name}_bytes, not both")
        try:
            Sender(ratio=ratio, max_bytes=max_bytes)
        except Error as error:
            raise Error(f"{self.name}_{'bytes' if ratio is None else 'ratio'}: {error}") from None
        cap = None if max_bytes is None else size("max_bytes", max_bytes)
        return Budget(None if ratio is None else float(ratio), cap)


@dataclass
class Peer:
    """One node."""

    downlink: Budget  # It never changes, as another budget has another replica.
    # The last fingerprint that it is known to have reached: in the common stream, and in its own.
    held: WeakKeyDictionary[DownlinkStream, str] = field(default_factory=WeakKeyDictionary)
    counted: int = 0  # the serial of its last reply that counted
    has_answered: bool = False
    may_have_files: bool = True  # until it says


@dataclass
class _Turns:
    """Tells whether training and evaluation follow two models, such as one and its moving average.

    Lossy patches to one replica would blur the two.
    """

    trained: str | None = None  # fingerprints
    evaluated: str | None = None
    mismatches: int = 0  # the rounds in a row that did not train the model last evaluated

    def is_apart(self, model: str, is_training: bool) -> bool:
        """Takes note of the model, and says whether it needs a replica of its own."""
        if is_training:
            if self.evaluated is not None:
                self.mismatches = 0 if self.evaluated == model else self.mismatches + 1
            self.trained, self.evaluated = model, None
        elif model != self.trained:
            self.evaluated = model
            return self.mismatches >= 2
        return False


class ServerState:
    """The settings, the nodes and their streams."""

    def __init__(self, uplink: Link, downlink: Link, effort: Effort, roles: Roles | None) -> None:
        Sender(effort=effort, roles=roles)  # judges them
        self.uplink, self.effort = uplink, effort
        self.has_budget = uplink.is_set or downlink.is_set
        self._downlink = downlink
        self._roles = role_names(roles)
        self.restart()

    def restart(self) -> None:
        """Forgets all nodes and models."""
        self.serial = 0
        self.share_kept = 1.0  # from round to round, of what packets have left unsent
        self.peers: dict[NodeId, Peer] = {}
        self._streams: dict[tuple[Budget, NodeId | None, bool], DownlinkStream] = {}
        self._turns: dict[tuple[Budget, NodeId | None], _Turns] = {}
        self._narrow_dtypes: dict[str, np.dtype[Any]] = {}

    def widened(self, arrays: Mapping[str, Array]) -> dict[str, Array] | None:
        """Gives the arrays with float32 for the dtypes that Flower cannot read, or None if it can.

        Nodes still get those dtypes.
        """
        wide = {}
        for name, array in arrays.items():
            if (values := view_of(array)) is not None and is_extension(values.dtype):
                self._narrow_dtypes[name] = values.dtype
                wide[name] = to_array(values.astype(np.float32))
        return {**arrays, **wide} if wide else None

    def roles_in(self, cargo: ModelArrays) -> dict[str, str]:
        """Gives the user's roles for these tensors."""
        if isinstance(self._roles, str):
            return dict.fromkeys(cargo.tensors, self._roles)
        if not self._streams and (unknown := self._roles.keys() - cargo.items.keys()):
            raise Error(f"roles mentions {min(unknown)!r}, but the model has no such tensor")
        return {name: role for name, role in self._roles.items() if name in cargo.items}

    def peer(self, node: NodeId) -> Peer:
        """Gives a node's record, which may be new."""
        if node not in self.peers:
            self.peers[node] = Peer(self._downlink.budget(node))
        return self.peers[node]

    def narrowed(self, model: Tensors) -> Tensors:
        """Undoes `widened`."""
        return {
            name: values.astype(self._narrow_dtypes.get(name, values.dtype), copy=False)
            for name, values in model.items()
        }

    def publish(
        self,
        form: Form,
        model: Tensors,
        roles: dict[str, str],
        route: tuple[Budget, NodeId | None],
        is_training: bool,
    ) -> DownlinkStream:
        """Gives a stream that is up to date. `route` is its budget, and any node that owns it."""
        (budget, owner), digest = route, fingerprint(model)
        turns = self._turns.setdefault(route, _Turns())
        is_apart = budget.is_lossy and turns.is_apart(digest, is_training)
        stream = self._streams.get((*route, is_apart))
        if stream is not None and stream.suits(form, model):
            stream.publish(model, digest)
        else:
            token = f"{REPLICAS[(owner is not None) + 2 * is_apart]}-{secrets.token_hex(4)}"
            stream = DownlinkStream(token, form, model, budget, self.effort, roles)
            self._streams[budget, owner, is_apart] = stream
        return stream

    def nodes_with_files(self) -> list[NodeId]:
        """Gives the nodes that are to be told when the run is over."""
        return [node for node, peer in self.peers.items() if peer.may_have_files]
