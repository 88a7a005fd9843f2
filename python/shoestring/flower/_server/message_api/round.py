"""A round of the server as Flower's messages and their replies."""

from collections.abc import Iterable, Iterator

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from shoestring import Error
from shoestring.flower._server.broadcast import Instruction
from shoestring.flower._server.budgets import NodeId
from shoestring.flower._server.message_api.fedavg import read_weight
from shoestring.flower._server.message_api.lazy_arrays import make_lazy_record
from shoestring.flower._server.round import ServerRound
from shoestring.flower._server.state import ServerState
from shoestring.flower._server.strategies import is_private
from shoestring.flower._wire.messages import (
    extract_header,
    extract_payload,
    find_model_key,
    insert_payload,
    make_failure,
)
from shoestring.flower._wire.model_arrays import read_models
from shoestring.flower._wire.protocol import DOWNLINK_TYPE, REPLICA_LOST
from shoestring.flower._wire.records import make_record


class MessageRound(ServerRound):
    """Puts a payload in place of the model in each of the messages, and reads their replies."""

    def __init__(
        self,
        state: ServerState,
        messages: list[Message],
        grid: Grid,
        strategy: Strategy,
        is_training: bool,
    ) -> None:
        self._grid = grid
        self._sent = {message.metadata.dst_node_id: message for message in messages}
        if len(self._sent) < len(messages):
            raise Error(
                "the strategy sends one node two models at once, and a node has one replica"
            )
        contents = [message.content for message in messages]
        models = read_models(content.array_records[find_model_key(content)] for content in contents)
        instructions: dict[NodeId, Instruction] = {
            node: Instruction(model, is_private(strategy, content.config_records.values()))
            for node, model, content in zip(self._sent, models, contents, strict=True)
        }
        if is_training:
            state.nodes.start_training(len(messages), len(list(grid.get_node_ids())))
        super().__init__(state, instructions, is_training)
        for node, message in self._sent.items():
            message.content = self._make_content(node)

    def collect_replies(self, replies: Iterable[Message], timeout: float) -> Iterator[Message]:
        """Gives the replies, after a second try with any node that has lost its replica."""
        retries = []
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in self._sent and reply.has_error() and REPLICA_LOST in _cause_of(reply):
                retries.append(self._make_retry(node, _cause_of(reply)))
            else:
                yield self._record_if_failed(reply)
        if retries:
            answers = self._grid.send_and_receive(retries, timeout=timeout)
            yield from map(self._record_if_failed, answers)

    def open_training(self, reply: Message, weight_key: str | None) -> Message:
        """Gives the reply with a record of arrays in place of its payload, or else a failure."""
        node = reply.metadata.src_node_id
        if node not in self._sent or reply.has_error() or not reply.content.array_records:
            return reply
        content, payload = extract_payload(reply.content)
        try:
            packed = self.accept_reply(node, payload, read_weight(content, weight_key))
        except Error as error:
            return make_failure(str(error), self._sent[node])
        record = make_lazy_record(packed) if packed.is_plain else make_record(packed.decode())
        content[find_model_key(content)] = record
        reply.content = content
        return reply

    def open_evaluation(self, reply: Message) -> Message:
        """Gives the reply without its header."""
        if reply.has_content() and reply.metadata.src_node_id in self._sent:
            reply.content, header = extract_header(reply.content)
            self.accept_evaluation(reply.metadata.src_node_id, header)
        return reply

    def _make_content(self, node: int) -> RecordDict:
        content, payload = self._sent[node].content, self.make_payload(node)
        return insert_payload(content, find_model_key(content), payload, DOWNLINK_TYPE)

    def _make_retry(self, node: int, cause: str) -> Message:
        self.forget_replica(node, cause)
        sent, content = self._sent[node].metadata, self._make_content(node)
        return Message(content, node, sent.message_type, ttl=sent.ttl, group_id=sent.group_id)

    def _record_if_failed(self, reply: Message) -> Message:
        if reply.has_error():
            self.record_failure(reply.metadata.src_node_id, _cause_of(reply))
        return reply


def _cause_of(reply: Message) -> str:
    return reply.error.reason or ""
