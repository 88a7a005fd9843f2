"""`Compressed` around a strategy of Flower's message API."""

import inspect
from collections.abc import Iterable, Iterator
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from shoestring import Error
from shoestring.flower._client.privacy import is_private
from shoestring.flower._server.message_api.fedavg import LazyRecord, PacketFedAvg, weight_of
from shoestring.flower._server.round import Request, ServerRound
from shoestring.flower._server.state import NodeId, ServerState
from shoestring.flower._server.strategies import innermost, spliced
from shoestring.flower._wire.headers import ADD_THE_MOD, LOST_THE_MODEL, RUN_IS_OVER, SECONDS_TO_END
from shoestring.flower._wire.messages import (
    carrying,
    failure,
    model_key,
    opened,
    with_note,
    without_note,
)
from shoestring.flower._wire.model_arrays import read_all
from shoestring.flower._wire.records import record_of

_TIMEOUT = 3600.0  # Flower's default, in seconds


class MessageHooks:
    """Each public method is what `Compressed` has in place of the strategy's."""

    def __init__(self, strategy: Strategy, hub: ServerState, wrapper: Any) -> None:
        self._strategy, self._hub, self._wrapper = strategy, hub, wrapper
        self._timeout = _TIMEOUT
        self._batches: dict[bool, _Batch] = {}  # by whether it is for training
        self._grid: Grid | None = None
        self._message_types: dict[NodeId, str] = {}  # the latest for each node

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Runs the strategy's own loop, which calls the hooks."""
        self._hub.restart()
        names = inspect.signature(self._strategy.start).parameters
        self._timeout = dict(zip(names, args, strict=False), **kwargs).get("timeout", _TIMEOUT)
        try:
            return type(self._strategy).start(self._wrapper, *args, **kwargs)
        finally:
            self._end_run()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Packs the strategy's messages."""
        messages = self._strategy.configure_train(server_round, self._widened(arrays), config, grid)
        return self._dispatch(list(messages), grid, is_training=True)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Packs the strategy's messages."""
        arrays = self._widened(arrays)
        messages = self._strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._dispatch(list(messages), grid, is_training=False)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Checks the replies, lets the strategy aggregate them, and adds the traffic's metrics."""
        if (batch := self._batches.pop(True, None)) is None:
            return self._strategy.aggregate_train(server_round, replies)
        core = innermost(self._strategy)
        weight_key = getattr(core, "weighted_by_key", None)
        checked = [batch.open(reply, weight_key) for reply in batch.collect(replies, self._timeout)]
        with spliced(core, PacketFedAvg):
            arrays, metrics = self._strategy.aggregate_train(server_round, checked)
        report = batch.exchange.close(server_round, is_used=arrays is not None)
        if arrays is not None:
            arrays.values()  # If the result is one node's reply, this makes it a plain record.
            if (mended := batch.exchange.mended(arrays)) is not None:
                arrays = record_of(mended)
        return arrays, MetricRecord({**(metrics or {}), **report})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Adds the traffic's metrics to the strategy's."""
        if (batch := self._batches.pop(False, None)) is None:
            return self._strategy.aggregate_evaluate(server_round, replies)
        replies = list(batch.collect(replies, self._timeout))
        for reply in replies:
            if reply.has_content() and reply.metadata.src_node_id in batch.exchange:
                reply.content, note = without_note(reply.content)
                batch.exchange.confirm(reply.metadata.src_node_id, note)
        metrics = self._strategy.aggregate_evaluate(server_round, replies)
        return MetricRecord({**(metrics or {}), **batch.exchange.close(server_round, is_used=True)})

    def _widened(self, arrays: ArrayRecord) -> ArrayRecord:
        wide = self._hub.widened(arrays)
        return arrays if wide is None else record_of(wide)

    def _dispatch(self, messages: list[Message], grid: Grid, *, is_training: bool) -> list[Message]:
        self._batches.pop(is_training, None)
        if loaded := [message for message in messages if message.content.array_records]:
            self._grid = grid
            self._message_types |= {m.metadata.dst_node_id: m.metadata.message_type for m in loaded}
            self._batches[is_training] = _Batch(
                loaded, grid, self._strategy, self._hub, is_training
            )
        return messages

    def _end_run(self) -> None:
        """Has the nodes that keep files remove them."""
        grid, self._grid = self._grid, None
        nodes = [node for node in self._hub.nodes_with_files() if node in self._message_types]
        if grid is None or not nodes:
            return
        content = with_note(RecordDict(), RUN_IS_OVER)
        try:
            online = set(grid.get_node_ids())
            messages = [Message(content, n, self._message_types[n]) for n in nodes if n in online]
            list(grid.send_and_receive(messages, timeout=SECONDS_TO_END))
        except Exception as error:  # It must not take the place of the run's result, or its error.
            log(WARNING, "shoestring: could not tell the nodes that the run is over: %r", error)


class _Batch:
    """Puts a parcel in place of the model in each of the messages, and sees to their replies."""

    def __init__(
        self,
        messages: list[Message],
        grid: Grid,
        strategy: Strategy,
        hub: ServerState,
        is_training: bool,
    ) -> None:
        self._grid = grid
        self._sent = {message.metadata.dst_node_id: message for message in messages}
        if len(self._sent) < len(messages):
            raise Error(
                "the strategy sends one node two models at once, and a node has one replica"
            )
        contents = [message.content for message in messages]
        cargos = read_all(content.array_records[model_key(content)] for content in contents)
        requests: dict[NodeId, Request] = {
            node: Request(cargo, is_private(strategy, content.config_records.values()))
            for node, cargo, content in zip(self._sent, cargos, contents, strict=True)
        }
        self.exchange = ServerRound(hub, requests, is_training)
        for node, message in self._sent.items():
            message.content = self._content_for(node)

    def collect(self, replies: Iterable[Message], timeout: float) -> Iterator[Message]:
        """Gives the replies, after a second try with any node that has lost the model."""
        again = []
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in self._sent and reply.has_error() and LOST_THE_MODEL in _cause(reply):
                again.append(self._with_full_copy(node))
            else:
                yield self._logged(reply)
        if again:
            yield from map(self._logged, self._grid.send_and_receive(again, timeout=timeout))

    def open(self, reply: Message, weight_key: str | None) -> Message:
        """Gives the reply with its model as a plain record, or the node's failure."""
        node = reply.metadata.src_node_id
        if node not in self._sent or reply.has_error() or not reply.content.array_records:
            return reply
        content, note, data = opened(reply.content)
        try:
            unread = self.exchange.accept(node, note, data, weight_of(content, weight_key))
        except Error as error:
            return failure(str(error), self._sent[node])
        update = unread.update
        record = LazyRecord(unread) if update.is_plain else record_of(update.arrays())
        content[model_key(content)] = record
        reply.content = content
        return reply

    def _content_for(self, node: int) -> RecordDict:
        content = self._sent[node].content
        return carrying(content, model_key(content), self.exchange.parcel(node), ADD_THE_MOD)

    def _with_full_copy(self, node: int) -> Message:
        self.exchange.forget(node)
        sent = self._sent[node].metadata
        content = self._content_for(node)
        return Message(content, node, sent.message_type, ttl=sent.ttl, group_id=sent.group_id)

    def _logged(self, reply: Message) -> Message:
        if reply.has_error():
            self.exchange.fail(reply.metadata.src_node_id, _cause(reply))
        return reply


def _cause(reply: Message) -> str:
    return reply.error.reason or ""
