"""What `stats()` returns, for Sync, the DDP hook and DiLoCo."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from shoestring import _core


@dataclass(frozen=True)
class Stats:
    """What one rank has sent so far, and what that has cost. Reading it involves no other rank.

    Attributes:
        steps: The steps so far. For the DDP hook these are the backward passes that were averaged.
        bytes_sent: All that this rank has sent to the others, without the network's own framing and
            what was sent at the start.
        error: The share of all that was waiting which the last packets left behind, from 0 to 1.
        residual: The size of what is waiting, in units of the update that one meeting adds.
        lag: The number of steps for which an update has lately waited before it was sent. Compare
            it with the length of the run to tell whether the ratio is too high.
        starved: The names of the tensors of whose recent updates next to nothing was sent.
        left_out: The meetings of Sync or DiLoCo in which this rank's update has not counted,
            because it was suddenly far larger than the others'.
        packing_seconds: The time spent on coding and on applying packets, on any thread.
        waiting_seconds: The time for which training stood still until packets were there.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(400, 400))
        >>> compression = shoestring.torch.compress_gradients(model, ratio=100)
        >>> model(torch.randn(8, 400)).square().sum().backward()
        >>> stats = compression.stats()
        >>> stats.steps, stats.error < 1, stats.starved
        (1, True, ())
    """

    steps: int = 0
    bytes_sent: int = 0
    error: float = 0.0
    residual: float = 0.0
    lag: float = 0.0
    starved: tuple[str, ...] = ()
    left_out: int = 0
    packing_seconds: float = 0.0
    waiting_seconds: float = 0.0


class Stopwatch:
    """Adds up the time that any threads spend in its blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()
        self._own = threading.local()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Counts the block when it ends."""
        self._own.start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds += time.perf_counter() - self._own.start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out a part of a block that is running on this thread."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._own.start += time.perf_counter() - start


def report_left_out() -> None:
    """Logs that this rank's update has not counted."""
    logging.getLogger("shoestring").warning(
        "this rank's update was suddenly far larger than the others', and has been left out"
    )


def stats_of(progress: _core.Progress, names: Sequence[str], period: float, totals: Stats) -> Stats:
    """Completes the totals with the core's figures, for which a round takes `period` steps."""
    return replace(
        totals,
        error=progress.error,
        residual=progress.residual,
        lag=max(progress.lag * period, totals.lag),
        starved=tuple(names[index] for index in progress.starved),
    )
