"""Running the core's meetings on a model's weights."""

from concurrent.futures import Future, wait
from contextlib import AbstractContextManager

import numpy as np
import numpy.typing as npt

from shoestring import NonFinite, _core
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.exchanges import Exchanges
from shoestring.torch._sync.overlapped.weights import Weights
from shoestring.torch._sync.sites import cohorts_of
from shoestring.torch._sync.stats import Stats, Stopwatch, report_left_out, stats_of


class Meetings:
    """Makes the calls in the order that `shoestring::Sync` asks for.

    Attributes:
        core: Has the method and its state.
        exchanges: Runs the meetings in the background.
        waiting: Runs while training stands still for the other ranks.
        has_diverged: Whether weights that are not finite have been seen, and not yet reported.
    """

    def __init__(
        self, weights: Weights, channel: Channel, reserve: int, threads: int, *, in_batches: bool
    ) -> None:
        place, cohorts = (channel.rank, channel.ranks), cohorts_of(weights.trained.values())
        self.core = _core.Sync(weights.layout(), *place, reserve, threads, cohorts, in_batches)
        self.weights, self.exchanges, self.waiting = weights, Exchanges(channel), Stopwatch()
        self._channel, self.has_diverged, self._last_turn = channel, False, 0
        self._running: dict[_core.Meeting, Future[None]] = {}
        for part in range(self.core.parts()):
            with weights.opened(self.core.slabs(part), "nothing") as own:
                self.core.share(part, own)

    def begin(self, *, is_closing: bool) -> None:
        """Starts that of the next part."""
        with self.exchanges.packing.running(), self._opened(self.core.next_part()) as own:
            self.has_diverged |= not self.core.begin(own, is_closing).is_finite()
        self._last_turn = self.core.steps()
        self.start_exchanges()

    def start_exchanges(self) -> None:
        """Runs those of the core's meetings that are not running yet."""
        self._running = {m: f for m, f in self._running.items() if m in self.core.meetings()}
        for meeting in self.core.meetings():
            if meeting not in self._running:
                self._running[meeting] = self.exchanges.start(meeting.exchange)

    def land(self) -> None:
        """Waits for the oldest."""
        self.start_exchanges()  # Ctrl-C may have come just after one had begun.
        oldest = self.core.meetings()[0]
        with self.waiting.running():
            self._running[oldest].result()
        left_out = self.core.left_out()
        with self.exchanges.packing.running(), self._opened(oldest.part()) as own:
            self.core.land(own)
        if self.core.left_out() > left_out and oldest.is_finite():
            report_left_out()

    def land_all(self) -> None:
        """Waits for all that are under way."""
        while self.core.meetings():
            self.land()

    def wait_for_exchanges(self) -> None:
        """Afterwards no thread reads the core's values."""
        wait(self._running.values())

    def rejoin(self) -> None:
        """Sets the weights to the shared ones."""
        for part in range(self.core.parts()):
            with self.exchanges.packing.running(), self._opened(part) as own:
                self.has_diverged |= not self.core.rejoin(part, own)

    def raise_if_diverged(self) -> None:
        """First makes the weights finite again, so that the program may go on."""
        if not self.has_diverged:
            return
        for part in range(self.core.parts()):
            with self._opened(part) as own:
                self.core.drop_updates(part, own)
        self.has_diverged = False
        raise NonFinite(
            "this rank's parameters have held a NaN or an infinity. Its last steps have been taken "
            "back, and the other ranks go on; to go on too, clear the optimizer's state"
        )

    def stats(self) -> Stats:
        """As `Sync.stats`."""
        totals = Stats(
            steps=self.core.steps(),
            bytes_sent=self.core.bytes_sent(),
            lag=max(self.core.steps() - self._last_turn, 0) if self._channel.ranks > 1 else 0,
            left_out=self.core.left_out(),
            packing_seconds=self.exchanges.packing.seconds,
            waiting_seconds=self.waiting.seconds,
        )
        names = list(self.weights.trained)
        return stats_of(self.core.progress(), names, self.core.period(), totals)

    def after_loading(self) -> None:
        """Runs the meetings again that were under way in the loaded state."""
        self._last_turn = self.core.steps()
        self.start_exchanges()

    def _opened(self, part: int) -> AbstractContextManager[list[npt.NDArray[np.uint8]]]:
        return self.weights.opened(self.core.slabs(part))
