"""Flower's nodes in this process, with each message counted as it would be serialized."""

from collections.abc import Iterable
from types import SimpleNamespace

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid:
    """Has all that Flower's workflows use of a `Grid`.

    Attributes:
        up: The bytes that the nodes have sent.
        down: Those that they have received.
        trips: The times that the server has sent messages and waited for the replies.
    """

    def __init__(self, app: ClientApp, nodes: int, *, keeps_state: bool) -> None:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self._app, self._keeps_state = app, keeps_state
        self._states = {node: RecordDict() for node in range(1, nodes + 1)}
        self.run = SimpleNamespace(run_id=1)
        self.up = self.down = self.trips = 0

    def get_node_ids(self) -> list[int]:
        """Gives 1, 2 and so on."""
        return list(self._states)

    def send_and_receive(
        self, messages: Iterable[Message], timeout: float | None = None
    ) -> list[Message]:
        """Has each node answer in turn."""
        self.trips += 1
        return list(map(self._deliver, messages))

    def _deliver(self, message: Message) -> Message:
        node, sent = message.metadata.dst_node_id, serde.message_to_proto(message)
        state = self._states[node] if self._keeps_state else RecordDict()
        try:
            reply = self._app(serde.message_from_proto(sent), Context(1, node, {}, state, {}))
        except Exception as error:  # Flower's runtimes do the same.
            reply = Message(Error(2, str(error)), reply_to=message)
        received = serde.message_to_proto(reply)
        self.down, self.up = self.down + sent.ByteSize(), self.up + received.ByteSize()
        return serde.message_from_proto(received)
