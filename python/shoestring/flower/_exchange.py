"""One batch of messages from the server, and the replies to it."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from logging import INFO, WARNING
from typing import Any, NamedTuple

from flwr.common import log

from shoestring import Error, WrongBase
from shoestring.flower._cargo import Cargo, pack_exactly
from shoestring.flower._hub import Hub, NodeId
from shoestring.flower._offer import Offer
from shoestring.flower._parcel import ADD_THE_MOD, Answer, Order, Parcel, picks_of
from shoestring.flower._stream import Budget, Stream
from shoestring.flower._updates import Clipping, Mean, Update


class Request(NamedTuple):
    """What a strategy has for one node. Nodes with equal models should share one `cargo`."""

    cargo: Cargo
    clipping: Clipping | None = None
    roles: Mapping[str, str] = {}  # known from the strategy; the user's come first


@dataclass
class _Shipment:
    """One model in one stream, and what its nodes have in common."""

    cargo: Cargo
    stream: Stream
    roles: dict[str, str]
    exact: bytes
    picks: list[int] | None
    blobs: dict[str | None, tuple[list[int], bytes]] = field(default_factory=dict)  # by `held`
    offers: dict[bool, Offer] = field(default_factory=dict)  # by whether the uplink is lossy


class _Delivery(NamedTuple):
    shipment: _Shipment
    uplink: Budget
    clipping: Clipping | None
    fingerprint: str
    offer: Offer | None


class Exchange:
    """Makes each node's parcel, takes its reply, and counts the bytes."""

    def __init__(self, hub: Hub, requests: Mapping[NodeId, Request], is_training: bool) -> None:
        hub.serial += 1
        self._hub, self._serial, self._is_training = hub, hub.serial, is_training
        self._mean = Mean()
        self._is_shared = len({id(request.cargo) for request in requests.values()}) == 1
        self._sizes: dict[str, list[int]] = {"up": [], "down": []}
        self._uplink_errors: list[float] = []
        self._without_mod: list[NodeId] = []
        self._deliveries: dict[NodeId, _Delivery] = {}

        shipments: dict[tuple[Budget, NodeId | None], _Shipment] = {}
        for node, request in requests.items():
            key = hub.peer(node).downlink, None if self._is_shared else node
            if key not in shipments:
                shipments[key] = self._ship(request, *key)
            self._deliveries[node] = self._deliver(node, shipments[key], request.clipping)

    def __contains__(self, node: NodeId) -> bool:
        return node in self._deliveries

    def needs_everything(self, node: NodeId) -> bool:
        """Whether the node is to get a full copy."""
        return self._deliveries[node].shipment.stream not in self._hub.peers[node].held

    def parcel(self, node: NodeId) -> Parcel:
        """Gives what the node lacks of the model, which may be nothing."""
        peer, (shipment, uplink, _, fingerprint, _) = self._hub.peers[node], self._deliveries[node]
        held = peer.held.get(shipment.stream)
        if held not in shipment.blobs:
            packets = [*shipment.stream.catch_up(held), shipment.exact]
            shipment.blobs[held] = list(map(len, packets)), b"".join(filter(None, packets))
        sizes, data = shipment.blobs[held]
        roles: dict[str, list[str]] = {}
        for name, role in shipment.roles.items() if self._is_training else ():
            roles.setdefault(role, []).append(name)
        order = Order(
            serial=self._serial,
            sizes=sizes,
            form=shipment.cargo.form,
            picks=shipment.picks,
            stream=shipment.stream.token,
            fingerprint=fingerprint,
            counted=peer.counted,
            ratio=uplink.ratio,
            max_bytes=uplink.max_bytes,
            effort=self._hub.effort,
            roles=roles,
        )
        parcel = Parcel(order.write(), data)
        self._sizes["down"].append(parcel.nbytes)
        return parcel

    def forget(self, node: NodeId) -> None:
        """Takes note that the node has lost its replica, so that its next parcel is a full copy."""
        log(INFO, "shoestring: node %s has lost the model, and is sent a full copy", node)
        self._hub.peers[node].held.pop(self._deliveries[node].shipment.stream, None)

    def confirm(self, node: NodeId) -> None:
        """Takes note that the node has the model."""
        peer, delivery = self._hub.peers[node], self._deliveries[node]
        peer.held[delivery.shipment.stream], peer.has_answered = delivery.fingerprint, True

    def accept(self, node: NodeId, note: Any, data: bytes, weight: float) -> Update:
        """Checks a trained model, and counts it in the mean with this weight.

        Raises:
            Error: It cannot be used. The cause has been logged.
        """
        delivery = self._deliveries[node]
        try:
            if note is None:
                raise Error(f"the reply holds plain arrays and not {ADD_THE_MOD}")
            self._sizes["up"].append(len(str(note)) + len(data))
            answer = Answer.read(note)
            if answer.serial != self._serial or delivery.offer is None:
                raise WrongBase("the reply is to another round's model")
            self.confirm(node)
            cap = delivery.uplink.max_bytes
            if cap is not None and len(data) > cap:
                raise Error(f"the reply takes {len(data)} bytes of an uplink of {cap}")
            if not 0 <= weight < math.inf:
                raise Error(f"the reply's weight is {weight}")
            update = Update(answer, data, delivery.offer, delivery.clipping, self._mean)
            self._mean.add(update, weight if self._is_shared else 0)
        except Error as error:
            cause = f"shoestring: {type(error).__name__}: {error}"
            self.fail(node, cause)
            raise Error(cause) from error
        self._hub.peers[node].counted = self._serial
        self._uplink_errors.append(answer.error)
        return update

    def fail(self, node: NodeId, cause: str) -> None:
        """Logs why a node has failed."""
        if "compression_mod()" in cause:
            self._without_mod.append(node)
        log(WARNING, "shoestring: node %s has failed: %s", node, ascii(cause)[1:-1])

    def close(self, server_round: int, is_used: bool) -> dict[str, float]:
        """Logs the traffic and gives it as metrics. Replies that went unused are to be reclaimed.

        Raises:
            Error: No node has the mod.
        """
        self._mean.clear()
        peers = self._hub.peers
        if len(self._without_mod) == len(self._deliveries) and not any(
            peer.has_answered for peer in peers.values()
        ):
            raise Error(f"no node can read the server's {ADD_THE_MOD}")
        for node in self._deliveries if self._is_training and not is_used else ():
            if peers[node].counted == self._serial:
                peers[node].counted = None

        downlink_errors = [d.shipment.stream.error for d in self._deliveries.values()]
        report = {"bytes-down": sum(self._sizes["down"]), "error-down": _mean(downlink_errors)}
        if self._is_training:
            report |= {"bytes-up": sum(self._sizes["up"]), "error-up": _mean(self._uplink_errors)}
        figures = ", ".join(f"{name} {round(value, 3):,}" for name, value in report.items())
        phase = "train" if self._is_training else "evaluate"
        log(INFO, "shoestring: round %s, %s: %s", server_round, phase, figures)
        return {f"shoestring/{name}": value for name, value in report.items()}

    def _ship(self, request: Request, downlink: Budget, owner: NodeId | None) -> _Shipment:
        cargo, tensors = request.cargo, request.cargo.tensors
        roles = {**request.roles, **self._hub.roles_in(cargo)}
        roles = {name: role for name, role in roles.items() if name in tensors}
        stream = self._hub.publish(cargo, roles, downlink, owner)
        others = {name: item for name, item in cargo.items.items() if name not in tensors}
        picks = picks_of(cargo, stream.names, list(others))
        return _Shipment(cargo, stream, roles, pack_exactly(others), picks)

    def _deliver(self, node: NodeId, shipment: _Shipment, clipping: Clipping | None) -> _Delivery:
        stream = shipment.stream
        if not self._is_training:
            return _Delivery(shipment, Budget(None, None), None, stream.fingerprint, None)
        uplink = self._hub.uplink.budget(node)
        is_lossy = uplink != Budget(None, None)
        if is_lossy not in shipment.offers:
            offer = stream.offer(shipment.cargo.tensors, shipment.roles, is_lossy)
            shipment.offers[is_lossy] = offer
        return _Delivery(shipment, uplink, clipping, stream.fingerprint, shipment.offers[is_lossy])


def _mean(errors: list[float]) -> float:
    return statistics.fmean(errors) if errors else 0.0
