"""One round of messages from the server, for training or for evaluation, and the replies to it."""

import math
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from logging import INFO, WARNING
from typing import Any, NamedTuple

from flwr.common import Array, log

from shoestring import Error, WrongBase
from shoestring._arguments import to_budget
from shoestring._core import Budget
from shoestring.flower._server.broadcast import Broadcast, Delivery, Instruction
from shoestring.flower._server.budgets import NodeId
from shoestring.flower._server.buffers import replace_negatives
from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.packet_mean import PacketMean
from shoestring.flower._server.state import Route, ServerState
from shoestring.flower._server.summation import Summed
from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.protocol import BASE_MISSING, DOWNLINK_TYPE, HAS_FILES, Payload
from shoestring.flower._wire.records import to_array, view_values

_EXCESS = (
    "shoestring: the downlink's budget would spoil a whole copy of the model, so nodes with no "
    "replica are sent more, as bytes-over shows. A `base` that is near the model makes it smaller"
)
_UNLIKE_SHAPES = (
    "the replies' arrays differ in shape. shoestring averages a matrix's first rows or columns "
    "only under an uplink budget, for replies of one dtype, and where the aggregation is that of "
    "Flower's own FedAvg or FedAdam and not overridden"
)


class _Recipient(NamedTuple):
    broadcast: Broadcast
    uplink: Budget
    is_private: bool
    is_passing: bool
    last_used_serial: int  # as it was before this round


class ServerRound:
    """Makes each node's payload, checks its reply, and counts the bytes.

    Attributes:
        mean: The mean of the replies that have been accepted.
        share_kept: As the nodes were told.
    """

    def __init__(
        self, state: ServerState, instructions: Mapping[NodeId, Instruction], is_training: bool
    ) -> None:
        state.serial += 1
        self._state, self._serial, self._is_training = state, state.serial, is_training
        is_common_model = len({id(each.model) for each in instructions.values()}) == 1
        self.mean = PacketMean(is_common_model)
        self.share_kept = state.share_kept
        self._is_summed = any(each.plan for each in instructions.values())
        self._clipped: float | None = None
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()  # of the replies' arrays
        self._has_variance_updates = False  # whether a reply holds an update in place of a variance
        self._downlink_sizes: list[int] = []
        self._uplink_sizes: list[int] = []
        self._uplink_errors: list[float] = []
        self._overshoots: list[bool] = []
        self._nodes_without_mod: list[NodeId] = []
        self._recipients: dict[NodeId, _Recipient] = {}
        self._deliveries: dict[NodeId, Delivery] = {}  # the latest for each node
        self._retried: set[NodeId] = set()
        self._bytes_over = 0

        broadcasts: dict[Route, Broadcast] = {}
        for node, instruction in instructions.items():
            record = state.nodes.register(node)
            route = Route(record.downlink, None if is_common_model else node)
            if route not in broadcasts:
                broadcasts[route] = Broadcast(state, instruction, route, is_training)
            self._recipients[node] = _Recipient(
                broadcasts[route],
                state.uplink.for_node(node) if is_training else to_budget(),
                is_training and instruction.is_private,
                state.nodes.is_passing(record),
                record.last_used_serial,
            )
            record.last_round = state.nodes.rounds

    def is_sent_whole(self, node: NodeId) -> bool:
        """Whether the node's latest payload needs no replica."""
        return self._deliveries[node].is_whole

    def make_payload(self, node: NodeId) -> Payload:
        """Gives what the node lacks of the model, which may be nothing."""
        recipient, record = self._recipients[node], self._state.nodes[node]
        delivery = recipient.broadcast.deliver_to(record, is_passing=recipient.is_passing)
        self._deliveries[node] = delivery
        # On a second try, the server has just learnt more of the node.
        is_passing = recipient.is_passing or record.keeps_state is False
        header = replace(
            delivery.header,
            counted=recipient.last_used_serial if self._is_training else 0,
            ratio=recipient.uplink.ratio,
            max_bytes=recipient.uplink.max_bytes,
            is_private=recipient.is_private,
            is_passing=is_passing and self._is_training and self._state.has_budget,
        )
        payload = Payload(header.to_json(), delivery.packets)
        self._downlink_sizes.append(payload.nbytes)
        self._bytes_over += delivery.bytes_over
        return payload

    def forget_replica(self, node: NodeId, cause: str) -> None:
        """Records why the node could not read its payload, so that it can read the next."""
        record = self._state.nodes[node]
        record.fingerprints.pop(self._recipients[node].broadcast.stream, None)
        self._retried.add(node)
        if BASE_MISSING in cause:
            log(WARNING, "shoestring: node %s lacks the base, so it is sent larger copies", node)
            record.lacks_base = True
        else:
            log(INFO, "shoestring: node %s has lost the model, and is sent a full copy", node)
            self._state.nodes.note_state_lost(record)

    def abandon(self) -> None:
        """Ends a round whose replies never came. The nodes' next payloads then need no replica."""
        nodes = self._state.nodes
        # The server never hears why a round has halted. A base that no node has would halt all.
        is_base_suspect = nodes.rounds >= 3 and not any(r.has_answered for r in nodes.values())
        for node, recipient in self._recipients.items():
            nodes[node].fingerprints.pop(recipient.broadcast.stream, None)
            if is_base_suspect and self._deliveries[node].header.has_base:
                self.forget_replica(node, BASE_MISSING)

    def accept_evaluation(self, node: NodeId, header: Any) -> None:
        """Records that the node has evaluated the model. `header` is its reply's, or None."""
        self._confirm_replica(node, has_files=header == HAS_FILES)

    def accept_reply(self, node: NodeId, payload: Payload | None, weight: float) -> PackedReply:
        """Checks a trained model, and adds it to the mean with this weight.

        Raises:
            Error: It cannot be used. The cause has been logged.
        """
        try:
            header, reply = self._read_reply(node, payload, weight)
            self.mean.add(reply, weight)
        except Error as error:
            cause = f"shoestring: {type(error).__name__}: {error}"
            self.record_failure(node, cause)
            raise Error(cause) from error
        self._state.nodes[node].last_used_serial = self._serial
        self._shapes.add(reply.shapes)
        self._uplink_errors.append(header.error)
        self._overshoots.append(bool(header.has_overshot))
        if reply.layout.updates & self._recipients[node].broadcast.stream.variances:
            self._has_variance_updates = True
        return reply

    def accept_summand(self, node: NodeId, header: Any, nbytes: int) -> int:
        """Records that the node's words are in the sum, and gives its number of examples."""
        return self._read_header(node, header, nbytes).examples

    def accept_sum(self, summed: Summed, senders: int) -> None:
        """Records what the sum of so many nodes' words has told."""
        self._clipped = summed.clipped
        self._overshoots = [place < summed.overshoots for place in range(senders)]

    @contextmanager
    def explaining_shapes(self) -> Iterator[None]:
        """Names the cause if the strategy fails on replies of different shapes."""
        try:
            yield
        except ValueError as error:
            if isinstance(error, Error) or len(self._shapes) < 2:
                raise
            raise Error(_UNLIKE_SHAPES) from error

    def record_failure(self, node: NodeId, cause: str) -> None:
        """Logs why a node has failed."""
        if "compression_mod()" in cause:
            self._nodes_without_mod.append(node)
        log(WARNING, "shoestring: node %s has failed: %s", node, ascii(cause)[1:-1])

    def repair_variances(self, result: Mapping[str, Array]) -> dict[str, Array] | None:
        """Gives the strategy's result with no negative variance, or None to leave it as it is.

        Server momentum can take a running variance below zero, and a budget's error may be what
        tips it. Such a value stays as it was in the model that was sent.
        """
        broadcast = next(iter(self._recipients.values())).broadcast
        repaired, is_lossy = {}, self._state.has_budget or self._is_summed
        if not is_lossy or self._has_variance_updates:
            return None
        for name in broadcast.stream.variances & result.keys() & broadcast.model.keys():
            values, earlier = view_values(result[name]), broadcast.model[name]
            if values is not None and (kept := replace_negatives(values, earlier)) is not None:
                repaired[name] = to_array(kept)
        return {**result, **repaired} if repaired else None

    def finish(self, server_round: int, *, were_replies_used: bool = True) -> dict[str, float]:
        """Logs the round's traffic, and gives it as metrics.

        If the strategy did not use the replies, the nodes will be told to send their content again.

        Raises:
            Error: No node has the mod.
        """
        self.mean.clear()
        self._state.adjust_damping(self._overshoots)
        nodes = self._state.nodes
        all_lack_mod = len(self._nodes_without_mod) == len(self._recipients)
        if all_lack_mod and not any(record.has_answered for record in nodes.values()):
            raise Error(f"no node can read the server's {DOWNLINK_TYPE}")
        if not were_replies_used:
            for node, recipient in self._recipients.items():
                nodes[node].last_used_serial = recipient.last_used_serial
        return self._report_traffic(server_round)

    def _confirm_replica(
        self, node: NodeId, *, has_files: bool, is_new: bool | None = None
    ) -> None:
        nodes, delivery = self._state.nodes, self._deliveries[node]
        record = nodes[node]
        if not delivery.header.is_copy:
            record.fingerprints[self._recipients[node].broadcast.stream] = (
                delivery.header.fingerprint
            )
            record.copies_paid = 0
        if is_new is False or not delivery.is_whole:
            nodes.note_state_kept(record)
        elif is_new and record.has_answered and node not in self._retried:
            nodes.note_state_lost(record)
        record.has_answered, record.may_have_files = True, has_files

    def _read_header(self, node: NodeId, text: Any, size: int) -> UplinkHeader:
        self._uplink_sizes.append(len(str(text)) + size)  # It may not be text.
        header = UplinkHeader.from_json(text)
        if header.serial != self._serial:
            raise WrongBase("the reply is to another round's model")
        self._confirm_replica(node, has_files=bool(header.has_files), is_new=bool(header.is_new))
        return header

    def _read_reply(
        self, node: NodeId, payload: Payload | None, weight: float
    ) -> tuple[UplinkHeader, PackedReply]:
        if payload is None:
            raise Error(f"the reply holds plain arrays and not {DOWNLINK_TYPE}")
        base, cap = self._deliveries[node].uplink_base, self._recipients[node].uplink.max_bytes
        size, has_budget = len(payload.packets), self._state.has_budget
        header = self._read_header(node, payload.header, size)
        if base is None:
            raise WrongBase("the reply is to a model that was only to be evaluated")
        if cap is not None and size > cap:
            raise Error(f"the reply takes {size} bytes of an uplink of {cap}")
        if has_budget and not 0 <= weight < math.inf:
            raise Error(f"the reply's weight is {weight}")
        return header, PackedReply(header, payload.packets, base, has_budget)

    def _report_traffic(self, server_round: int) -> dict[str, float]:
        errors = [delivery.error for delivery in self._deliveries.values()]
        report = {"bytes-down": sum(self._downlink_sizes), "error-down": _mean_or_zero(errors)}
        if any(self._state.nodes[node].downlink.is_set for node in self._recipients):
            report["bytes-over"] = self._bytes_over
        if self._bytes_over and not self._state.has_reported_excess:
            self._state.has_reported_excess = True
            log(INFO, _EXCESS)
        if self._is_training:
            report["bytes-up"] = sum(self._uplink_sizes)
        if self._clipped is not None:
            report["clipped-up"] = self._clipped
        if self._is_training and not self._is_summed:
            report["error-up"] = _mean_or_zero(self._uplink_errors)
        figures = ", ".join(f"{name} {round(value, 3):,}" for name, value in report.items())
        phase = "train" if self._is_training else "evaluate"
        log(INFO, "shoestring: round %s, %s: %s", server_round, phase, figures)
        return {f"shoestring/{name}": value for name, value in report.items()}


def _mean_or_zero(errors: list[float]) -> float:
    return statistics.fmean(errors) if errors else 0.0
