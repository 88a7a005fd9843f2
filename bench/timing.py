"""Timing jobs side by side."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

_LONG_ENOUGH = 30  # seconds


class Prepared(NamedTuple):
    """A job with something to do before each run, off the clock."""

    prepare: Callable[[], object]
    run: Callable[[], object]


Timed = Callable[[], object] | Prepared


def speeds(runs: Sequence[Timed], nbytes: int, repeats: int) -> list[float]:
    """Gives each run's median MB/s. They take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + repeats):
        for job, seconds in zip(runs, times, strict=True):
            prepare, run = job if isinstance(job, Prepared) else (lambda: None, job)
            prepare()
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        if len(times[0]) > 1 and sum(map(sum, times)) > _LONG_ENOUGH:
            break
    return [nbytes / 1e6 / statistics.median(seconds[1:]) for seconds in times]
