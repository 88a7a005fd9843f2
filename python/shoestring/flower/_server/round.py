"""One batch of messages from the server, and the replies to it."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from logging import INFO, WARNING
from typing import Any, NamedTuple

from flwr.common import Array, log

from shoestring import Error, WrongBase
from shoestring.flower._client.overshoot import next_share_kept
from shoestring.flower._server.buffers import without_negatives
from shoestring.flower._server.downlink import Budget, DownlinkStream
from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.packet_mean import PacketMean, Reply
from shoestring.flower._server.state import NodeId, ServerState
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.headers import (
    ADD_THE_MOD,
    HAS_FILES,
    DownlinkHeader,
    Payload,
    UplinkHeader,
    dtype_masks,
    mask_of,
    masks_by_value,
    picks_of,
)
from shoestring.flower._wire.model_arrays import ModelArrays, pack_exactly
from shoestring.flower._wire.records import to_array, view_of


class Request(NamedTuple):
    """What a strategy has for one node. Nodes with equal models should share one `cargo`."""

    cargo: ModelArrays
    is_private: bool = False
    roles: Mapping[str, str] = {}  # known from the strategy; the user's come first


@dataclass
class _Shipment:
    """One model in one stream, and what its nodes have in common."""

    stream: DownlinkStream
    order: DownlinkHeader  # but for what depends on the node
    exact: bytes
    offer: UplinkBase | None  # for training
    blobs: dict[str | None, tuple[list[int], bytes]] = field(default_factory=dict)  # by `held`


class _Delivery(NamedTuple):
    shipment: _Shipment
    uplink: Budget
    is_private: bool
    counted: int  # as the node's record had it before this batch


class ServerRound:
    """Makes each node's parcel, takes its reply, and counts the bytes."""

    def __init__(
        self, hub: ServerState, requests: Mapping[NodeId, Request], is_training: bool
    ) -> None:
        hub.serial += 1
        self._hub, self._serial, self._is_training = hub, hub.serial, is_training
        is_shared = len({id(request.cargo) for request in requests.values()}) == 1
        self._mean = PacketMean(is_shared)
        self._has_updates = False  # whether some replies hold updates in place of variances
        self._sizes: dict[str, list[int]] = {"up": [], "down": []}
        self._uplink_errors: list[float] = []
        self._overshot: list[bool] = []
        self._without_mod: list[NodeId] = []
        self._deliveries: dict[NodeId, _Delivery] = {}

        shipments: dict[tuple[Budget, NodeId | None], _Shipment] = {}
        for node, request in requests.items():
            peer = hub.peer(node)
            route = peer.downlink, None if is_shared else node
            if route not in shipments:
                shipments[route] = self._ship(request, route)
            uplink = hub.uplink.budget(node) if is_training else Budget(None, None)
            is_private = is_training and request.is_private
            self._deliveries[node] = _Delivery(shipments[route], uplink, is_private, peer.counted)

    def __contains__(self, node: NodeId) -> bool:
        return node in self._deliveries

    def needs_everything(self, node: NodeId) -> bool:
        """Whether the node is to get a full copy."""
        return self._deliveries[node].shipment.stream not in self._hub.peers[node].held

    def parcel(self, node: NodeId) -> Payload:
        """Gives what the node lacks of the model, which may be nothing."""
        shipment, uplink, is_private, counted = self._deliveries[node]
        held = self._hub.peers[node].held.get(shipment.stream)
        if held not in shipment.blobs:
            packets = [*shipment.stream.catch_up(held), shipment.exact]
            shipment.blobs[held] = list(map(len, packets)), b"".join(filter(None, packets))
        sizes, data = shipment.blobs[held]
        order = replace(
            shipment.order,
            sizes=sizes,
            counted=counted if self._is_training else 0,
            ratio=uplink.ratio,
            max_bytes=uplink.max_bytes,
            is_private=is_private,
        )
        parcel = Payload(order.write(), data)
        self._sizes["down"].append(parcel.nbytes)
        return parcel

    def forget(self, node: NodeId) -> None:
        """Takes note that the node has lost its replica, so that its next parcel is a full copy."""
        log(INFO, "shoestring: node %s has lost the model, and is sent a full copy", node)
        self._hub.peers[node].held.pop(self._deliveries[node].shipment.stream, None)

    def confirm(self, node: NodeId, note: Any = None) -> None:
        """Takes note that the node has the model. The note is that of its evaluation."""
        peer, shipment = self._hub.peers[node], self._deliveries[node].shipment
        peer.held[shipment.stream], peer.has_answered = shipment.order.fingerprint, True
        peer.may_have_files = note == HAS_FILES

    def accept(self, node: NodeId, note: Any, data: bytes, weight: float) -> Reply:
        """Checks a trained model, and counts it in the mean with this weight.

        Raises:
            Error: It cannot be used. The cause has been logged.
        """
        delivery, has_budget = self._deliveries[node], self._hub.has_budget
        offer = delivery.shipment.offer
        try:
            if note is None:
                raise Error(f"the reply holds plain arrays and not {ADD_THE_MOD}")
            self._sizes["up"].append(len(str(note)) + len(data))
            answer = UplinkHeader.read(note)
            if answer.serial != self._serial or offer is None:
                raise WrongBase("the reply is to another round's model")
            self.confirm(node, HAS_FILES if answer.has_files else None)
            cap = delivery.uplink.max_bytes
            if cap is not None and len(data) > cap:
                raise Error(f"the reply takes {len(data)} bytes of an uplink of {cap}")
            if has_budget and not 0 <= weight < math.inf:
                raise Error(f"the reply's weight is {weight}")
            update = PackedReply(answer, data, offer, has_budget)
            self._mean.add(update, weight)
        except Error as error:
            cause = f"shoestring: {type(error).__name__}: {error}"
            self.fail(node, cause)
            raise Error(cause) from error
        self._hub.peers[node].counted = self._serial
        self._uplink_errors.append(answer.error)
        self._overshot.append(bool(answer.has_overshot))
        self._has_updates |= bool(update.layout.updates & delivery.shipment.stream.variances)
        return Reply(update, self._mean)

    def mended(self, result: Mapping[str, Array]) -> dict[str, Array] | None:
        """Gives the strategy's result with no negative variance, or None to leave it as it is.

        Server momentum can take a running variance below zero, and a budget's error may be what
        tips it. Such a value stays as it was in the model that was sent.
        """
        shipment, mended = next(iter(self._deliveries.values())).shipment, {}
        if shipment.offer is None or not self._hub.has_budget or self._has_updates:
            return None
        for name in shipment.stream.variances & result.keys() & shipment.offer.model.keys():
            values, earlier = view_of(result[name]), shipment.offer.model[name]
            if values is not None and (kept := without_negatives(values, earlier)) is not None:
                mended[name] = to_array(kept)
        return {**result, **mended} if mended else None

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
        self._hub.share_kept = next_share_kept(self._hub.share_kept, self._overshot)
        peers = self._hub.peers
        if len(self._without_mod) == len(self._deliveries) and not any(
            peer.has_answered for peer in peers.values()
        ):
            raise Error(f"no node can read the server's {ADD_THE_MOD}")
        for node, delivery in self._deliveries.items() if not is_used else ():
            peers[node].counted = delivery.counted

        downlink_errors = [d.shipment.stream.error for d in self._deliveries.values()]
        report = {"bytes-down": sum(self._sizes["down"]), "error-down": _mean(downlink_errors)}
        if self._is_training:
            report |= {"bytes-up": sum(self._sizes["up"]), "error-up": _mean(self._uplink_errors)}
        figures = ", ".join(f"{name} {round(value, 3):,}" for name, value in report.items())
        phase = "train" if self._is_training else "evaluate"
        log(INFO, "shoestring: round %s, %s: %s", server_round, phase, figures)
        return {f"shoestring/{name}": value for name, value in report.items()}

    def _ship(self, request: Request, route: tuple[Budget, NodeId | None]) -> _Shipment:
        cargo, tensors = request.cargo, request.cargo.tensors
        roles = {**request.roles, **self._hub.roles_in(cargo)}
        roles = {name: role for name, role in roles.items() if name in tensors}
        model = self._hub.narrowed(tensors)
        stream = self._hub.publish(cargo.form, model, roles, route, self._is_training)
        replica, fractions = stream.replica, stream.fractions(model)
        others = {name: item for name, item in cargo.items.items() if name not in tensors}
        order = DownlinkHeader(
            serial=self._serial,
            sizes=[],
            form=cargo.form,
            picks=picks_of(cargo, list(replica), list(others)),
            dtypes=dtype_masks({name: values.dtype for name, values in model.items()}, replica),
            stream=stream.token,
            fingerprint=stream.fingerprint,
            fractions=mask_of(fractions, replica),
        )
        if not self._is_training:
            return _Shipment(stream, order, pack_exactly(others), None)
        roles = {**dict.fromkeys(stream.statistics, "buffer"), **roles}
        order = replace(
            order,
            effort=self._hub.effort,
            roles=masks_by_value(roles, replica),
            share_kept=self._hub.share_kept if self._hub.has_budget else None,
        )
        # Clipping bounds the whole distance from the model, so there the statistics take their lag.
        fresh = {n for n, v in tensors.items() if roles.get(n) == "buffer" and v.ndim <= 1}
        fresh = set() if request.is_private else fresh | stream.magnitudes
        offer = stream.offer(tensors, fractions, fresh, self._hub.share_kept)
        return _Shipment(stream, order, pack_exactly(others), offer)


def _mean(errors: list[float]) -> float:
    return statistics.fmean(errors) if errors else 0.0
