"""Speed through the Python API, as ratios to peers that are timed in turn with it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import baselines
import shoestring
from baselines import Job
from corpus.update import Update, size_of
from rivals import ours
from shoestring._arguments import Effort
from shoestring._demo.network import Weights
from tables import print_table
from timing import speeds

_COLUMNS = 2048


class Race(NamedTuple):
    """Our job, and a peer's."""

    name: str
    run: Callable[[], object]
    peer: Job


def report(update: Update, repeats: int) -> None:
    """Prints the races against peers in two layouts, then the speed at other budgets.

    The peers make temporaries of each tensor's size. Small ones come warm from the allocator and
    large ones fresh from the system, so the layout changes their speed far more than ours.
    """
    matrix = as_one_matrix(update.difference)
    for layout, values in (("As one matrix", matrix), ("As a model", update.difference)):
        print_table(
            [layout, "MB/s", "Peer", "Peer's MB/s", "Ratio"],
            (_row(race, size_of(values), repeats) for race in _races(values)),
        )
    settings: list[tuple[float | None, Effort]] = [(None, "fast")]
    settings += [(ratio, "best") for ratio in (8, 100, 1000)]
    settings += [(ratio, "fast") for ratio in (2, 8, 100, 1000)]
    print_table(
        ["MB/s with a base", "`pack`", "`Sender.pack`", "`unpack`", "`Aggregator.add`"],
        (_against_base(update, ratio, effort, repeats) for ratio, effort in settings),
    )


def as_one_matrix(values: Weights) -> Weights:
    """Joins all tensors, and drops what does not fill a row."""
    flat = np.concatenate([array.ravel() for array in values.values()])
    return {"all": flat[: len(flat) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)}


def report_scaling(repeats: int) -> None:
    """Prints how the time of the best effort at 100x grows with a matrix, and with the tensors."""

    def jobs(rows: int, columns: int) -> list[Callable[[], object]]:
        encode = partial(ours.encode, {"all": _graded(rows, columns)}, 100, "best")
        return [encode, encode().decode]

    def tiny(count: int) -> list[Callable[[], object]]:
        values = np.random.default_rng(0).standard_normal((count, 4, 4), np.float32)
        data = (encode := partial(shoestring.pack, list(values), ratio=3, threads=1))()
        return [encode, partial(shoestring.unpack, data, threads=1)]

    def row(name: str, small_and_large: list[Callable[[], object]]) -> list[str]:
        rates = speeds(small_and_large, 1, repeats)
        return [name, *(f"{rates[i] / rates[i + 2]:.1f}×" for i in range(2))]

    pairs = [
        ((1000, 1000), (3162, 3162)),
        ((2048, 2048), (6476, 6476)),
        ((5000, 768), (50_000, 768)),
    ]
    rows = [
        row(
            " to ".join("{:,} × {:,}".format(*shape) for shape in pair),
            jobs(*pair[0]) + jobs(*pair[1]),
        )
        for pair in pairs
    ]
    rows.append(row("10,000 tensors of 4 × 4 to 100,000, at 3×", tiny(10_000) + tiny(100_000)))
    print_table(["Ten times the values", "Time to encode", "To decode"], rows)


def _graded(rows: int, columns: int) -> np.ndarray:
    """Singular values that fall as one over the root of their place, so that every rank pays."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    strengths = np.arange(1, 513, dtype=np.float32) ** -0.5
    return np.asarray((normal((rows, 512)) * strengths) @ normal((512, columns)))


def _races(values: Weights) -> Iterator[Race]:
    best = partial(ours.encode, values, 100, "best")
    encode_cabac, decode_cabac = baselines.deepcabac(values, 100)
    top_k = baselines.top_k(values)
    yield Race("best, encode at 100×", best, encode_cabac)
    yield Race("best, encode at 100×", best, top_k)
    yield Race("best, decode at 100×", best().decode, decode_cabac)

    dense, sparse = (partial(ours.encode, values, ratio, "fast") for ratio in (32, 300))
    encode_8bit, decode_8bit = baselines.uniform_8bit(values)
    yield Race("fast, encode at 32×", dense, encode_8bit)
    yield Race("fast, decode at 32×", dense().decode, decode_8bit)
    yield Race("fast, encode at 300×", sparse, top_k)
    yield Race("fast, decode at 300×", sparse().decode, baselines.fresh_copy(values))
    packet = shoestring.pack(values, ratio=300, effort="fast")
    add = partial(shoestring.Aggregator(threads=1).add, packet, 3.0)
    yield Race("fast, add at 300×", add, baselines.dense_sum(values))
    yield Race("fast, two threads at 32×", partial(dense, threads=2), Job("one thread", dense))


def _row(race: Race, nbytes: int, repeats: int) -> list[str]:
    if callable(race.peer.run):
        our, their = speeds([race.run, race.peer.run], nbytes, repeats)
    else:
        (our,), their = speeds([race.run], nbytes, repeats), race.peer.run
    ratio = f"{our / their:.2f}×"
    return [race.name, f"{our:,.0f}", race.peer.name, f"{their:,.0f}", ratio]


def _against_base(update: Update, ratio: float | None, effort: Effort, repeats: int) -> list[str]:
    new, old = update.new, update.old
    stateless = partial(shoestring.pack, new, old, ratio=ratio, effort=effort, threads=1)
    data = stateless()
    runs: list[Callable[[], object]] = [
        stateless,
        partial(shoestring.Sender(ratio=ratio, effort=effort, threads=1).pack, new, old),
        partial(ours.unpack, data, old),
        partial(shoestring.Aggregator(old, threads=1).add, data),
    ]
    name = f"{effort}, {ratio:g}×" if ratio else "lossless"
    return [name, *(f"{speed:,.0f}" for speed in speeds(runs, update.nbytes, repeats))]
