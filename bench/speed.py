"""Speed through the Python API, as ratios to peers that are timed in turn with it."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import peers
import shoestring
from peers import Job
from shoestring._demo.network import Weights
from tables import print_table
from updates import Update

_COLUMNS = 2048
_PAGE = 1024  # in float32 values


def report(update: Update, repeats: int) -> None:
    """Prints the races against peers in two layouts, then the speed at other budgets.

    The peers make temporaries of each tensor's size. Small ones come warm from the allocator and
    large ones fresh from the system, so the layout changes their speed far more than ours.
    """
    flat = np.concatenate([array.ravel() for array in update.difference.values()])
    matrix = flat[: len(flat) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)
    for layout, values in (("As one matrix", {"all": matrix}), ("As a model", update.difference)):
        headings = [layout, "MB/s", "Peer", "Peer's MB/s", "Ratio", "Goal"]
        print_table(headings, _race(values, repeats))
    print_table(
        ["MB/s with a base", "`pack`", "`Sender.pack`", "`unpack`", "`Aggregator.add`"],
        (_against_base(update, ratio, repeats) for ratio in (None, 2, 8, 32, 100, 300, 5000)),
    )


def _race(values: Weights, repeats: int) -> Iterator[list[str]]:
    def pack(ratio: float, threads: int = 1) -> bytes:
        return shoestring.pack(values, ratio=ratio, effort="fast", threads=threads)

    encode_8bit, decode_8bit = peers.uniform_8bit(values)
    total = shoestring.Aggregator(threads=1)
    one_thread = Job("one thread", partial(pack, 32))
    races: list[tuple[str, Callable[[], object], Job, float]] = [
        ("encode at 32×", partial(pack, 32), encode_8bit, 5),
        ("decode at 32×", partial(_unpack, pack(32)), decode_8bit, 5),
        ("encode at 300×", partial(pack, 300), peers.top_k(values), 10),
        ("decode at 300×", partial(_unpack, pack(300)), peers.fresh_copy(values), 0.5),
        ("add at 300×", partial(total.add, pack(300), 3.0), peers.dense_sum(values), 3),
        ("encode at 32×, two threads", partial(pack, 32, 2), one_thread, 1.6),
    ]
    nbytes = sum(array.nbytes for array in values.values())
    for name, run, peer, goal in races:
        ours, theirs = _speeds([run, peer.run], nbytes, repeats)
        ratio = f"{ours / theirs:.2f}×"
        yield [name, f"{ours:,.0f}", peer.name, f"{theirs:,.0f}", ratio, f"{goal:g}×"]


def _against_base(update: Update, ratio: float | None, repeats: int) -> list[str]:
    new, old = update.new, update.old
    stateless = partial(shoestring.pack, new, old, ratio=ratio, effort="fast", threads=1)
    data = stateless()
    runs: list[Callable[[], object]] = [
        stateless,
        partial(shoestring.Sender(ratio=ratio, effort="fast", threads=1).pack, new, old),
        partial(_unpack, data, old),
        partial(shoestring.Aggregator(old, threads=1).add, data),
    ]
    speeds = _speeds(runs, update.nbytes, repeats)
    return [f"{ratio:g}×" if ratio else "lossless", *(f"{speed:,.0f}" for speed in speeds)]


def _unpack(data: bytes, base: Weights | None = None) -> None:
    """Writes to every page of the result too, since pages of zeros are not mapped until then."""
    for array in shoestring.unpack(data, base, threads=1).values():
        array.ravel()[::_PAGE] = 0


def _speeds(runs: list[Callable[[], object]], nbytes: int, repeats: int) -> list[float]:
    """Gives each run's median MB/s. They take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + repeats):
        for run, seconds in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    return [nbytes / 1e6 / statistics.median(seconds[1:]) for seconds in times]
