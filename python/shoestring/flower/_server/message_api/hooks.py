"""`Compressed` around a strategy of Flower's message API."""

import inspect
from collections.abc import Iterable
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from shoestring.flower._server.budgets import NodeId
from shoestring.flower._server.message_api import fedavg
from shoestring.flower._server.message_api.lazy_arrays import load_record
from shoestring.flower._server.message_api.round import MessageRound
from shoestring.flower._server.state import CLEANUP_SECONDS, ServerState
from shoestring.flower._server.strategies import unwrap
from shoestring.flower._wire.messages import insert_header
from shoestring.flower._wire.protocol import RUN_IS_OVER
from shoestring.flower._wire.records import make_record

_TIMEOUT = 3600.0  # Flower's default, in seconds


class MessageHooks:
    """Each public method is what `Compressed` has in place of the strategy's."""

    def __init__(self, strategy: Strategy, state: ServerState, wrapper: Any) -> None:
        self._strategy, self._state, self._wrapper = strategy, state, wrapper
        self._timeout = _TIMEOUT
        self._rounds: dict[bool, MessageRound] = {}  # those under way, by `is_training`
        self._grid: Grid | None = None
        self._message_types: dict[NodeId, str] = {}  # the latest for each node

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Runs the strategy's own loop on the wrapper, so that it calls the hooks."""
        self._state.reset()
        names = inspect.signature(self._strategy.start).parameters
        self._timeout = dict(zip(names, args, strict=False), **kwargs).get("timeout", _TIMEOUT)
        try:
            return type(self._strategy).start(self._wrapper, *args, **kwargs)
        finally:
            self._end_run()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Packs the models in the strategy's messages."""
        messages = self._strategy.configure_train(server_round, self._widen(arrays), config, grid)
        return self._start_round(list(messages), grid, is_training=True)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Packs the models in the strategy's messages."""
        arrays = self._widen(arrays)
        messages = self._strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._start_round(list(messages), grid, is_training=False)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> fedavg.Outcome:
        """Checks the replies, lets the strategy aggregate them, and adds the traffic's metrics."""
        if (current := self._rounds.pop(True, None)) is None:
            return self._strategy.aggregate_train(server_round, replies)
        weight_key = getattr(unwrap(self._strategy), "weighted_by_key", None)
        collected = current.collect_replies(replies, self._timeout)
        opened = [current.open_training(reply, weight_key) for reply in collected]
        with current.explaining_shapes():
            arrays, metrics = fedavg.aggregate_train(
                self._strategy, current.mean, server_round, opened
            )
        traffic = current.finish(server_round, were_replies_used=arrays is not None)
        if arrays is not None:
            load_record(arrays)  # The result may be one node's reply.
            if (repaired := current.repair_variances(arrays)) is not None:
                arrays = make_record(repaired)
        return arrays, MetricRecord({**(metrics or {}), **traffic})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Adds the traffic's metrics to the strategy's."""
        if (current := self._rounds.pop(False, None)) is None:
            return self._strategy.aggregate_evaluate(server_round, replies)
        collected = current.collect_replies(replies, self._timeout)
        opened = [current.open_evaluation(reply) for reply in collected]
        metrics = self._strategy.aggregate_evaluate(server_round, opened)
        return MetricRecord({**(metrics or {}), **current.finish(server_round)})

    def _widen(self, arrays: ArrayRecord) -> ArrayRecord:
        widened = self._state.widen_arrays(arrays)
        return arrays if widened is None else make_record(widened)

    def _start_round(
        self, messages: list[Message], grid: Grid, *, is_training: bool
    ) -> list[Message]:
        self._rounds.pop(is_training, None)
        if with_model := [message for message in messages if message.content.array_records]:
            self._grid = grid
            for message in with_model:
                self._message_types[message.metadata.dst_node_id] = message.metadata.message_type
            self._rounds[is_training] = MessageRound(
                self._state, with_model, grid, self._strategy, is_training
            )
        return messages

    def _end_run(self) -> None:
        """Has the nodes that keep files remove them."""
        grid, self._grid = self._grid, None
        nodes = [node for node in self._state.nodes_with_files() if node in self._message_types]
        if grid is None or not nodes:
            return
        content = insert_header(RecordDict(), RUN_IS_OVER)
        try:
            online = set(grid.get_node_ids())
            messages = [Message(content, n, self._message_types[n]) for n in nodes if n in online]
            list(grid.send_and_receive(messages, timeout=CLEANUP_SECONDS))
        except Exception as error:  # It must not take the place of the run's result, or its error.
            log(WARNING, "shoestring: could not tell the nodes that the run is over: %r", error)
