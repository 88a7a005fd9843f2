"""Running the core's exchanges in the background, in one order on every rank."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.stats import Stopwatch

AllToAll: TypeAlias = Callable[[bytes, list[int], list[int]], npt.NDArray[np.uint8]]


class Exchanges:
    """One exchange packs while the one before it is on the wire.

    Attributes:
        packing: Runs while one works, and not while it waits for the wire.
    """

    def __init__(self, channel: Channel) -> None:
        self.packing = Stopwatch()
        self._channel = channel
        self._pool = ThreadPoolExecutor(2, "shoestring")
        self._last: list[Future[None]] = []

    def start(self, exchange: Callable[[AllToAll], None]) -> Future[None]:
        """Its use of the channel waits until the exchange before it has ended."""
        earlier = self._last

        def all_to_all(
            outgoing: bytes, sent: list[int], received: list[int]
        ) -> npt.NDArray[np.uint8]:
            with self.packing.paused():
                wait(earlier)
                return self._channel.all_to_all(outgoing, sent, received)

        def run() -> None:
            with self.packing.running():
                exchange(all_to_all)

        self._last = [self._pool.submit(run)]
        return self._last[0]

    def later(self, work: Callable[[], None]) -> None:
        """Runs other work on the same threads."""
        self._pool.submit(work)
