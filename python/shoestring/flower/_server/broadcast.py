"""One model on its way to the nodes of one route, in one round."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import shoestring
from shoestring.flower._server.first_copy import FirstCopy, Packets
from shoestring.flower._server.nodes import NodeRecord
from shoestring.flower._server.state import Route, ServerState
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.headers import DownlinkHeader, encode_order
from shoestring.flower._wire.masks import encode_dtypes, encode_labels, encode_names
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.tensors import Tensors, clip_to_one, is_fraction
from shoestring.flower._wire.whole_items import pack_whole


class Instruction(NamedTuple):
    """What a strategy has for one node.

    Attributes:
        model: The model to send. Nodes with equal models must share this object.
        is_private: Whether the strategy is differentially private.
        roles: The roles that are known from the strategy. The user's own override them.
        plan: The plan for a summable reply, if that is wanted.
    """

    model: ModelArrays
    is_private: bool = False
    roles: Mapping[str, str] = {}
    plan: bytes = b""


class Delivery(NamedTuple):
    """What a node is sent. Nodes that need the same packets share one, and so the same bytes.

    Attributes:
        header: The header, without the fields that depend on the node.
        uplink_base: The base of the reply, or None if the model is only to be evaluated.
        error: The error of the latest patch, or of the copy.
        is_whole: Whether it needs no replica.
        bytes_over: By how much a whole model exceeds the budget.
    """

    header: DownlinkHeader
    packets: bytes
    uplink_base: UplinkBase | None
    error: float
    is_whole: bool
    bytes_over: int


class Broadcast:
    """Publishes the model, and chooses how each node gets it: by its replica, or as a lossy copy.

    Attributes:
        stream: The stream in which it was published.
        model: Its tensors, as the strategy has them.
    """

    def __init__(
        self, state: ServerState, instruction: Instruction, route: Route, is_training: bool
    ) -> None:
        self._state, self._instruction, self._is_training = state, instruction, is_training
        self._budget, model = route.budget, instruction.model
        self.model = model.tensors
        roles = {**instruction.roles, **state.roles_for(model)}
        roles = {name: role for name, role in roles.items() if name in self.model}
        self._narrowed = state.narrow_tensors(self.model)
        self.stream = state.publish(model.form, self._narrowed, roles, route, is_training)
        self._roles = {**dict.fromkeys(self.stream.statistics, "buffer"), **roles}
        self._whole = {name: item for name, item in model.items.items() if name not in self.model}
        self._last_packets = [instruction.plan] * bool(instruction.plan) + [pack_whole(self._whole)]
        self._deliveries: dict[tuple[bool, str | None, bool], Delivery] = {}

    def deliver_to(self, record: NodeRecord, *, is_passing: bool) -> Delivery:
        """Gives what the node lacks of the model, which may be nothing."""
        nodes, may_use_base = self._state.nodes, not record.lacks_base
        # Under secure aggregation, a node that has lost its replica gets no second try.
        is_trusted = record.keeps_state if self._instruction.plan else nodes.may_keep_state(record)
        held = record.fingerprints.get(self.stream) if is_trusted else None
        is_copy = self._is_copy_better(record, held, is_passing)
        if is_copy and record.keeps_state and not is_passing:
            record.copies_paid += 1
        key = is_copy, None if is_copy else held, may_use_base
        if key not in self._deliveries:
            self._deliveries[key] = (
                self._deliver_copy(self.stream.copy(self._narrowed, may_use_base))
                if is_copy
                else self._deliver(self.stream.catch_up(held, may_use_base), *self._replica)
            )
        return self._deliveries[key]

    def _is_copy_better(self, record: NodeRecord, held: str | None, is_passing: bool) -> bool:
        """A node gets a replica once the copies that it has had would have paid for one."""
        stream, may_use_base = self.stream, not record.lacks_base
        if not self._budget.is_set or (held is not None and not is_passing):
            return False
        if not (record.keeps_state if is_passing else self._state.nodes.may_keep_state(record)):
            return True
        if not is_passing and (stream.is_at_origin(may_use_base) or record.copies_paid == math.inf):
            return False
        copy_bytes = stream.copy(self._narrowed, may_use_base).packets.nbytes
        return stream.most_bytes_for(held, may_use_base) > (1 + record.copies_paid) * copy_bytes

    @cached_property
    def _replica(self) -> tuple[DownlinkHeader, UplinkBase | None, float]:
        stream = self.stream
        header, base = self._describe(stream.replica, stream.fingerprint, self._state.share_kept)
        if base is not None:
            stream.lend_replica(base)
        return header, base, stream.error

    def _deliver_copy(self, copy: FirstCopy) -> Delivery:
        header, base = self._describe(copy.tensors, shoestring.fingerprint(copy.tensors), 1.0)
        if self._is_training:
            self.stream.copier.note_training(self._narrowed, copy.tensors)
        return self._deliver(copy.packets, replace(header, is_copy=True), base, copy.error)

    def _deliver(
        self, packets: Packets, header: DownlinkHeader, base: UplinkBase | None, error: float
    ) -> Delivery:
        items = [*packets.items, *self._last_packets]
        header = replace(header, sizes=list(map(len, items)), has_base=packets.has_base)
        cap = self._budget.cap(sum(values.nbytes for values in self.stream.replica.values()))
        over = max(packets.nbytes - cap, 0) if packets.is_whole and cap is not None else 0
        return Delivery(header, b"".join(filter(None, items)), base, error, packets.is_whole, over)

    def _describe(
        self, sent: Tensors, fingerprint: str, lag_kept: float
    ) -> tuple[DownlinkHeader, UplinkBase | None]:
        """Gives the header for nodes that are to hold `sent`, and the base of their replies."""
        state, instruction, narrowed = self._state, self._instruction, self._narrowed
        fractions = {
            name
            for name, values in (narrowed.items() if self._budget.is_set else ())
            if is_fraction(values) and sent[name].max() > 1
        }
        header = DownlinkHeader(
            serial=state.serial,
            sizes=[],
            form=instruction.model.form,
            picks=encode_order(instruction.model, list(sent), list(self._whole)),
            dtypes=encode_dtypes({name: v.dtype for name, v in narrowed.items()}, sent),
            stream=self.stream.id,
            fingerprint=fingerprint,
            fractions=encode_names(fractions, sent),
        )
        if not self._is_training:
            return header, None

        header = replace(
            header,
            effort=state.effort,
            roles=encode_labels(self._roles, sent),
            share_kept=state.share_kept if state.has_budget else None,
            is_summed=bool(instruction.plan),
        )
        buffers = {name for name, role in self._roles.items() if role == "buffer"}
        statistics = {name for name, v in self.model.items() if name in buffers and v.ndim <= 1}
        # Clipping bounds the whole distance from the model, so under it every tensor has its lag.
        without_lag = set() if instruction.is_private else statistics | self.stream.magnitudes
        return header, UplinkBase(self.model, clip_to_one(sent, fractions), without_lag, lag_kept)
