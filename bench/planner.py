"""The time and memory of the planner of recomputation."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from memory import peak_of
from shoestring.recompute import Chain, plan
from tables import print_table

# Of ColossalAI's C solver on such chains, on one AMD EPYC core. Its package lacks that source.
_STATED_SECONDS = {100: 5.4, 200: 29.0, 400: 188.0}


def report() -> None:
    """Prints a row for each length of chain, at a quarter of the memory with no recomputation."""

    def row(stages: int, mode: Any) -> list[str]:
        chain = _chain(stages)
        budget = plan(chain, 2**60).peak // 4
        work = partial(plan, chain, budget, mode=mode)
        found, peak = peak_of(work)
        ours = statistics.median(_seconds(work) for _ in range(5))
        cells = [
            f"{stages:,}",
            mode,
            f"{found.overhead:.2%}",
            f"{1e3 * ours:.1f}",
            f"{peak / 1e6:.0f}",
        ]
        if mode != "exact" or stages not in _STATED_SECONDS:
            return [*cells, "", ""]
        theirs = _STATED_SECONDS[stages]
        return [*cells, f"{theirs:.1f}", f"{theirs / ours:.0f}×"]

    cases = [(100, "exact"), (200, "exact"), (400, "exact"), (400, "fast"), (1000, "fast")]
    headings = ["Stages", "Mode", "Overhead", "ms", "MB", "ColossalAI's stated seconds", "Ratio"]
    print_table(headings, (row(*case) for case in cases))


def _chain(stages: int) -> Chain:
    random = np.random.default_rng(0)
    x = random.integers(10**6, 10**7, stages + 1)
    xbar, ftmp, btmp = (random.integers(0, k * 10**7, stages + 1) for k in (5, 1, 1))
    ftime = random.uniform(1, 10, stages)
    return Chain(
        ftime.tolist(), [*(2 * ftime), 0], *(a.tolist() for a in (x, x + xbar, ftmp[1:], x + btmp))
    )


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
