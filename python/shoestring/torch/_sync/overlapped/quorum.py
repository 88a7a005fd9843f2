"""Sync among the replicas of torchft's quorum, which come and go.

Each quorum has one *round*, which ends in a *roll call* and is then committed or not. A replica
answers the roll call only when it has every message of the round, and commits only when all have
answered. So a round that any replica has applied can be applied by all.

Most rounds carry a batch of meetings. One that follows a change of the replicas carries none. It
*checks* that all have the same history, since the sizes of later messages depend on that.

Equal histories mean equal shared weights: those change only with a commit, a healing or a load, and
each of these gives a new history. A replica that is alone commits its own steps.
"""

import hashlib
import os
import struct
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from shoestring import Error, fingerprint
from shoestring._interrupts import run_to_the_end
from shoestring.torch._sync.exchanges import AllToAll
from shoestring.torch._sync.overlapped.meetings import Meetings
from shoestring.torch._sync.overlapped.peers import Peers
from shoestring.torch._sync.overlapped.torchft_channel import TorchftChannel
from shoestring.torch._sync.overlapped.untrained import Untrained
from shoestring.torch._sync.overlapped.values import (
    Values,
    read_values,
    share_updates,
    write_values,
)
from shoestring.torch._sync.overlapped.weights import Weights
from shoestring.torch._sync.sites import Site

_ANSWER = struct.Struct("<8sI8sd?")
_STEPS_ALONE = 4  # between the quorums of a replica that has no peer

# A Manager takes a key once and for good, so its latest Sync answers under it.
_LATEST: WeakKeyDictionary[Any, "ref[Quorum]"] = WeakKeyDictionary()


class _Answer(NamedTuple):
    member: bytes
    round: int  # by that member's own count
    history: bytes  # a digest of the first shared weights and all rounds since
    budget: float  # that it wants
    is_closing: bool


class Quorum(Peers):
    """Each replica saves its state as if it were alone."""

    def __init__(
        self, model: torch.nn.Module, weights: Weights, manager: Any, threads: int
    ) -> None:
        self._manager, self._channel = manager, TorchftChannel(manager)
        self._site = Site(model, weights.trained.values())
        self.place, self.untrained = (0, 1), Untrained(model, weights.frozen)
        self.meetings = Meetings(weights, self._channel, 0, threads, in_batches=True)
        self._member, self._rounds, self._budget = os.urandom(8), 0, 0.0
        self._history = _digest((self._digest_of_weights(), self.untrained.unchanged_frozen()))
        self._commits: dict[bytes, int] = {}  # each member's last round that this history has
        self._answers: list[_Answer] = []
        self._roll_call: Future[None] | None = None  # of a batch that is under way
        self._healing: dict[str, Any] | None = None  # from the replica that heals this one
        self._must_check, self._steps_alone = True, 0
        _register(manager, self)

    def take_turns(self) -> None:
        """As `Peers.take_turns`."""
        if self._channel.ranks == 1:
            self._steps_alone += 1
        if self._roll_call and self.meetings.core.is_landing_due():
            self._end_batch()
        is_due = self._must_check or self._steps_alone >= _STEPS_ALONE
        if self._budget and (is_due or self.meetings.core.turns_due()):
            self._start_round(is_closing=False)
            while self._channel.has_too_few:
                self._start_round(is_closing=False)

    def finish(self) -> None:
        """As `Peers.finish`."""
        has_ended = False
        while not has_ended:
            if self._roll_call:
                self._end_batch()
            has_ended = self._start_round(is_closing=True)
        run_to_the_end(self.meetings.rejoin)

    def set_budget(self, budget: float) -> None:
        """The replicas use the least that any of them wants."""
        self._budget = budget
        if not self.meetings.core.budget():
            self.meetings.core.set_budget(budget)

    def slowest(self, seconds: float) -> tuple[float, int]:
        """As `Peers.slowest`. This is before the first quorum."""
        return self._site.maximum(seconds), 2

    def after_loading(self) -> None:
        """As `Peers.after_loading`."""
        self.meetings.core.regroup(0, 1)
        self.meetings.after_loading()
        if self._roll_call:
            self._roll_call.exception()
            self._roll_call = None
            self._channel.refuse_round("a state has been loaded")
            self._channel.commit()
        self._history, self._commits = self._digest_of_weights(), {}
        self._budget, self._must_check = self.meetings.core.budget(), True
        self._answers = []

    def close(self) -> None:
        """The connections are the Manager's."""

    def state_for_healing(self) -> dict[str, Any]:
        """Gives what a replica that is behind needs of this one."""
        return {
            "layout": repr(self.meetings.weights.layout()),
            "shared": [values.shared.clone() for _, _, values in read_values(self.meetings)],
            "steps": self.meetings.core.steps(),
            "frozen": self.untrained.unchanged_frozen(),
            "history": self._history,
            "commits": self._commits,
        }

    def receive_healing(self, state: dict[str, Any] | None) -> None:
        """Keeps it until the program's own state has been loaded, which may hold the model."""
        self._healing = state

    def _start_round(self, *, is_closing: bool) -> bool:
        """Says whether all replicas have finished."""
        with self.meetings.waiting.running():
            is_new = self._channel.join_quorum()
        self._heal()
        self._rounds, self._steps_alone = self._rounds + 1, 0
        are_closing = bool(self._answers) and all(each.is_closing for each in self._answers)
        if is_new or are_closing or self._channel.ranks == 1:
            with self.meetings.waiting.running():
                return self._check(is_closing)
        if self._must_check:  # The others expect a batch. A failure has them check too.
            self._channel.refuse_round("a state has been loaded")
            self._commit()
            return False
        for _ in range(self.meetings.core.batch()):
            self.meetings.begin(is_closing=is_closing)
        self._roll_call = self.meetings.exchanges.start(
            lambda all_to_all: self._call_roll(all_to_all, is_closing)
        )
        return False

    def _end_batch(self) -> None:
        """After a failure, the meetings stay until the next quorum shows what became of them."""
        with self.meetings.waiting.running():
            if self._roll_call:
                self._roll_call.exception()
            self.meetings.wait_for_exchanges()
            self._roll_call = None
            has_committed = self._commit()
        if has_committed:
            self.meetings.land_all()
            self._agree_on_budget()

    def _check(self, is_closing: bool) -> bool:
        channel, are_closing, is_outvoted = self._channel, False, False
        if not channel.failure:
            self.meetings.core.regroup(channel.rank, channel.ranks)
        with suppress(ConnectionError):
            self._call_roll(channel.all_to_all, is_closing)
            histories = Counter(answer.history for answer in self._answers)
            if len(histories) > 1:
                is_outvoted = self._history != histories.most_common(1)[0][0]
                channel.refuse_round("the replicas have different histories")
            elif are_closing := all(answer.is_closing for answer in self._answers):
                self.untrained.agree_on_checksums(channel)
                self.untrained.average(channel)
                self._call_roll(channel.all_to_all, is_closing)
        if not self._commit():
            if self._site.maximum(is_outvoted):
                self._ask_for_healing()
            return False
        if channel.ranks == 1:
            run_to_the_end(lambda: share_updates(self.meetings))
        self._agree_on_budget()
        if are_closing:
            self._answers = []
        return are_closing

    def _call_roll(self, all_to_all: AllToAll, is_closing: bool) -> None:
        own = _ANSWER.pack(self._member, self._rounds, self._history, self._budget, is_closing)
        sizes = [len(own)] * self._channel.ranks
        everyones = all_to_all(own * len(sizes), sizes, sizes).tobytes()
        self._answers = [_Answer(*fields) for fields in _ANSWER.iter_unpack(everyones)]

    def _commit(self) -> bool:
        self._must_check = not self._channel.commit()
        self.meetings.core.charge(_ANSWER.size * (self._channel.ranks - 1))
        if self._must_check:
            return False
        self._history = _digest(self._answers)
        self._commits = self._commits | {answer.member: answer.round for answer in self._answers}
        return True

    def _agree_on_budget(self) -> None:
        if (budget := min(each.budget for each in self._answers)) != self.meetings.core.budget():
            self.meetings.core.set_budget(budget)

    def _ask_for_healing(self) -> None:
        """torchft heals a replica whose step is lower than another's."""
        if not (state := self._manager.state_dict())["step"]:
            raise Error(
                "the replicas start from different models; leave the Manager's init_sync on"
            )
        self._manager.load_state_dict(state | {"step": state["step"] - 1})

    def _heal(self) -> None:
        state, self._healing, meetings = self._healing, None, self.meetings
        if state is None:
            return
        if state["layout"] != repr(meetings.weights.layout()):
            raise Error("this replica has another model than those that are running")
        self.untrained.check_frozen(state["frozen"])
        if state["commits"].get(self._member) == self._rounds:
            meetings.land_all()  # They have been applied, and so are owed no more.
        for index, _, own in read_values(meetings):
            write_values(
                meetings, index, Values(state["shared"][index], own.residual, own.update.zero_())
            )
        meetings.core.set_steps(state["steps"])
        self._history, self._commits = state["history"], state["commits"]

    def _digest_of_weights(self) -> bytes:
        shared = [fingerprint([values.shared]) for _, _, values in read_values(self.meetings)]
        return _digest((self.meetings.weights.layout(), shared))


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:8]


def _register(manager: Any, quorum: Quorum) -> None:
    def load(state: dict[str, Any] | None) -> None:
        if latest := _LATEST[manager]():
            latest.receive_healing(state)

    def save() -> dict[str, Any] | None:
        latest = _LATEST[manager]()
        return latest.state_for_healing() if latest else None

    if manager not in _LATEST:
        manager.register_state_dict_fn("shoestring", load, save)
    _LATEST[manager] = ref(quorum)
