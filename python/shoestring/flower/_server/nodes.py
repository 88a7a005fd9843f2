"""What the server has learnt of its nodes: which keep state, and which come back."""

import math
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from shoestring._core import Budget
from shoestring.flower._server.budgets import LinkBudget, NodeId
from shoestring.flower._server.downlink import DownlinkStream

_LONGEST_ABSENCE = 16  # training rounds, after which a node's residual is stale


@dataclass
class NodeRecord:
    """What the server knows of one node.

    Attributes:
        downlink: Its downlink's budget. That never changes, as another budget has another replica.
        fingerprints: For each stream, the last replica that it is known to have reached.
        last_used_serial: The serial of its last reply that the strategy used.
        last_round: The number of training rounds when it was last sent a model.
        keeps_state: Whether it keeps state from one message to the next, or None if unknown.
        copies_paid: The lossy copies that it was sent while a replica would have served it.
        lacks_base: Whether it has failed to read a difference from the shared base.
        has_answered: Whether it has ever read a payload.
        may_have_files: False once it has said that it keeps no files.
    """

    downlink: Budget
    fingerprints: WeakKeyDictionary[DownlinkStream, str] = field(default_factory=WeakKeyDictionary)
    last_used_serial: int = 0
    last_round: int | None = None
    keeps_state: bool | None = None
    copies_paid: float = 0
    lacks_base: bool = False
    has_answered: bool = False
    may_have_files: bool = True


class Nodes(dict[NodeId, NodeRecord]):
    """Every node that has been sent a model.

    Attributes:
        rounds: The training rounds so far, the current one included.
    """

    def __init__(self, downlink: LinkBudget) -> None:
        super().__init__()
        self.rounds = 0
        self._downlink, self._usual_absence = downlink, 1.0
        self._counts: Counter[bool | None] = Counter()  # by `keeps_state`

    def start_training(self, sampled: int, available: int) -> None:
        """Counts a round in which so many of the nodes train."""
        self.rounds += 1
        self._usual_absence = available / sampled

    def register(self, node: NodeId) -> NodeRecord:
        """Gives a node's record, and starts one if the node is new."""
        if node not in self:
            self[node] = NodeRecord(self._downlink.for_node(node))
        return self[node]

    def may_keep_state(self, record: NodeRecord) -> bool:
        """Takes a node that has not shown it yet to be like most of those that have."""
        if record.keeps_state is None:
            return self._counts[True] >= self._counts[False]
        return record.keeps_state

    def is_passing(self, record: NodeRecord) -> bool:
        """Whether what the node stores now is unlikely to be of use to it later."""
        last = record.last_round
        absence = self._usual_absence if last is None else self.rounds - last
        return absence > _LONGEST_ABSENCE or not self.may_keep_state(record)

    def note_state_kept(self, record: NodeRecord) -> None:
        """Records that the node has found what it stored for an earlier message."""
        self._set(record, True)

    def note_state_lost(self, record: NodeRecord) -> None:
        """Records that it has not. One that has kept state before is taken to have restarted."""
        record.copies_paid = math.inf if record.keeps_state else 0
        self._set(record, None if record.keeps_state else False)

    def _set(self, record: NodeRecord, keeps_state: bool | None) -> None:
        self._counts[record.keeps_state] -= 1
        self._counts[keeps_state] += 1
        record.keeps_state = keeps_state
