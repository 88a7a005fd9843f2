"""Running the core's meetings on a model's weights."""

from collections import deque
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager

import numpy as np
import numpy.typing as npt

from shoestring import NonFinite, _core
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.exchanges import Exchanges
from shoestring.torch._sync.overlapped.weights import Weights
from shoestring.torch._sync.stats import Stats, Stopwatch, stats_of


class Meetings:
    """Makes the calls in the order that `shoestring::Sync` asks for.

    Attributes:
        core: Has the method and its state.
    """

    def __init__(self, weights: Weights, channel: Channel, reserve: int, threads: int) -> None:
        self.core = _core.Sync(weights.layout(), channel.rank, channel.ranks, reserve, threads)
        self._weights, self._exchanges, self._waiting = weights, Exchanges(channel), Stopwatch()
        self._running: deque[tuple[_core.Meeting, Future[None]]] = deque()
        for part in range(self.core.parts()):
            with self._opened(part) as own:
                self.core.share(part, own)

    def take_turns(self) -> None:
        """Lands and begins the meetings that are due after this step."""
        while self.core.is_landing_due():
            self._land()
        while self.core.is_turn_due():
            self._begin(is_closing=False)

    def land_all(self) -> None:
        """Waits for those that are under way."""
        while self.core.meetings():
            self._land()

    def finish(self) -> None:
        """Meets until all ranks have come here, and sets the weights to the shared ones."""
        self.land_all()
        while not self.core.is_finished():
            self._begin(is_closing=True)
            self._land()
        for part in range(self.core.parts()):
            with self._exchanges.packing.running(), self._opened(part) as own:
                self.core.rejoin(part, own)

    def load(self, saved: npt.NDArray[np.uint8]) -> None:
        """Takes the core's state, and runs the meetings again that were under way in it."""
        self.core.load(saved)
        wait([future for _, future in self._running])
        self._running.clear()
        self._start_new()

    def stats(self) -> Stats:
        """As `Sync.stats`."""
        totals = Stats(
            steps=self.core.steps(),
            bytes_sent=self.core.bytes_sent(),
            packing_seconds=self._exchanges.packing.seconds,
            waiting_seconds=self._waiting.seconds,
        )
        names = list(self._weights.trained)
        return stats_of(self.core.progress(), names, self.core.period(), totals)

    def _begin(self, *, is_closing: bool) -> None:
        with self._exchanges.packing.running(), self._opened(self.core.next_part()) as own:
            self.core.begin(own, is_closing)
        self._start_new()

    def _start_new(self) -> None:
        started = [meeting for meeting, _ in self._running]
        for meeting in self.core.meetings():
            if meeting not in started:
                self._running.append((meeting, self._exchanges.start(meeting.exchange)))

    def _land(self) -> None:
        self._start_new()  # Ctrl-C may have come just after one had begun.
        oldest = self.core.meetings()[0]
        while self._running[0][0] is not oldest:
            self._running.popleft()
        with self._waiting.running():
            self._running[0][1].result()
        try:
            with self._exchanges.packing.running(), self._opened(oldest.part()) as own:
                self.core.land(own)
        except NonFinite:
            raise NonFinite("the parameters of some rank hold a NaN or an infinity") from None

    def _opened(self, part: int) -> AbstractContextManager[list[npt.NDArray[np.uint8]]]:
        return self._weights.opened(self.core.slabs(part))
