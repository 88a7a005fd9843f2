"""Whom a rank of Sync meets, and when."""

import struct
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error, fingerprint
from shoestring._interrupts import run_to_the_end
from shoestring._views import local
from shoestring.torch._sync.buffers import start_as_the_first_rank
from shoestring.torch._sync.gloo import channel_for
from shoestring.torch._sync.overlapped.meetings import Meetings
from shoestring.torch._sync.overlapped.untrained import Untrained
from shoestring.torch._sync.overlapped.weights import Weights
from shoestring.torch._sync.replicas import Replicas
from shoestring.torch._sync.sites import Site


class Peers(ABC):
    """Runs the meetings of one rank.

    Attributes:
        place: The rank and the number of ranks under which its state is saved.
    """

    meetings: Meetings
    untrained: Untrained
    place: tuple[int, int]

    @abstractmethod
    def take_turns(self) -> None:
        """Lands and begins the meetings that are due after this step."""

    @abstractmethod
    def finish(self) -> None:
        """Meets until all ranks have come here, and gives them the same model."""

    @abstractmethod
    def set_budget(self, budget: float) -> None:
        """All ranks call it with the same bytes for a step."""

    @abstractmethod
    def slowest(self, seconds: float) -> tuple[float, int]:
        """Gives the longest of the ranks' times as far as it can be known, and their number."""

    @abstractmethod
    def after_loading(self) -> None:
        """Goes on from the state that the core has now."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of its connections."""


class Group(Peers):
    """The ranks of a process group, which stay to the end."""

    def __init__(
        self,
        model: torch.nn.Module,
        weights: Weights,
        group: dist.ProcessGroup | None,
        threads: int,
        settings: object,
    ) -> None:
        replicas = Replicas(model, group)
        self._channel = channel = channel_for(replicas.group)
        channel.check_same("Sync's ratio or link", settings)
        start_as_the_first_rank(model, weights.trained | weights.frozen, channel)
        self.place, self.untrained = (channel.rank, channel.ranks), Untrained(model, weights.frozen)
        self._site = Site(model, weights.trained.values())
        reserve = int(self._site.maximum(self.untrained.bytes_to_reserve(channel.ranks)))
        # Meetings have a channel to themselves, since they run while the program goes on.
        self._background = channel_for(replicas.group)
        self.meetings = Meetings(weights, self._background, reserve, threads, in_batches=False)
        self._is_closing = False  # so that a `finish` which Ctrl-C has stopped can go on
        replicas.stop_all_reduce()

    def take_turns(self) -> None:
        """As `Peers.take_turns`."""
        self._is_closing = False
        while self.meetings.core.is_landing_due():
            self.meetings.land()
        for _ in range(self.meetings.core.turns_due()):
            self.meetings.begin(is_closing=False)

    def finish(self) -> None:
        """As `Peers.finish`."""
        meetings = self.meetings
        if self._channel.ranks == 1:
            return
        meetings.land_all()
        while not (self._is_closing and meetings.core.is_finished()):
            meetings.begin(is_closing=True)
            self._is_closing = True
            meetings.land()
        run_to_the_end(meetings.rejoin)
        sent = self.untrained.average(self._channel)
        own = fingerprint([local(each) for each in meetings.weights.trained.values()])
        results = self._gather_fixed("16sd", own.encode(), sent)
        self._is_closing = False
        if len({digits for digits, _ in results}) > 1:
            raise Error("the ranks' shared weights differ; load states that were saved together")
        meetings.core.charge(int(self._site.maximum(max(nbytes for _, nbytes in results))))

    def set_budget(self, budget: float) -> None:
        """As `Peers.set_budget`."""
        self.meetings.land_all()
        self._channel.check_same("the new ratio", budget)
        self.meetings.core.set_budget(budget)

    def slowest(self, seconds: float) -> tuple[float, int]:
        """As `Peers.slowest`."""
        (longest,) = max(self._gather_fixed("d", seconds))
        return self._site.maximum(longest), self._channel.ranks

    def after_loading(self) -> None:
        """As `Peers.after_loading`."""
        self._is_closing = False
        self.meetings.after_loading()

    def close(self) -> None:
        """As `Peers.close`. A meeting that is under way must still reach the others."""
        self._channel.close()
        if not self.meetings.core.meetings():
            self._background.close()

    def _gather_fixed(self, layout: str, *fields: object) -> list[tuple[Any, ...]]:
        own, ranks = struct.pack(f"<{layout}", *fields), self._channel.ranks
        everyones = self._channel.all_to_all(own * ranks, [len(own)] * ranks, [len(own)] * ranks)
        return list(struct.iter_unpack(f"<{layout}", everyones.tobytes()))
