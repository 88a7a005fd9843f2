"""Every codec on every update, from coarse to fine: bytes, error and time."""

import math
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import rivals
from corpus.update import Update, size_of
from rivals.coded import Coded, Rival
from shoestring._cli.compare.distortion import combined, distortion_of
from shoestring._cli.compare.plot import draw_curves
from shoestring._demo.network import Weights
from tables import print_table
from timing import speeds

LEVELS = (5, 10, 15, 20)  # in dB


class Point(NamedTuple):
    """What one setting came to."""

    nbytes: int
    snr: float


Curves = Mapping[str, list[Point]]


def report(updates: Iterable[Update], plot: Path) -> None:
    """Prints the bytes at equal error, and draws the curves."""
    codecs = list(rivals.installed())
    found: dict[str, Curves] = {}
    for update in updates:
        found[update.name] = {rival.name: list(_trace(rival, update)) for rival in codecs}
    _print_equal_error(found)
    _draw(found).savefig(plot, dpi=100)
    print(f"The curves are in {plot}.\n")


def report_near_100x(update: Update, repeats: int) -> None:
    """Prints each codec's size, error and speed at its setting that comes nearest to 100x."""
    values = update.difference
    nbytes = size_of(values)

    def row(rival: Rival) -> list[str]:
        tried = []
        for encode in rival.sweep(values):
            size = encode().nbytes
            tried.append((abs(math.log(100 * size / nbytes)), encode))
            if size >= nbytes / 100:
                break
        encode = min(tried, key=lambda pair: pair[0])[1]
        coded = encode()
        encoding, decoding = speeds([encode, coded.decode], nbytes, repeats)
        return [
            rival.name,
            f"{nbytes / coded.nbytes:.0f}×",
            f"{_snr_of(coded, values):.1f}",
            f"{encoding:,.0f}",
            f"{decoding:,.0f}" if coded.decodes_apart else "within encode",
        ]

    # NNCodec is timed at its defaults, which are its faster setting here.
    timed = (rival for rival in rivals.installed() if "rate-aware" not in rival.name)
    print_table([update.name, "Ratio", "SNR in dB", "Encode MB/s", "Decode MB/s"], map(row, timed))


def _snr_of(coded: Coded, values: Weights) -> float:
    decoded = coded.decode()
    return combined(distortion_of(x, decoded[name], None) for name, x in values.items()).snr


def _trace(rival: Rival, update: Update) -> Iterator[Point]:
    """Stops once it is past the highest level."""
    print(f"Sweeping {rival.name} on {update.name}.", file=sys.stderr)
    for encode in rival.sweep(update.difference):
        coded = encode()
        yield (point := Point(coded.nbytes, _snr_of(coded, update.difference)))
        if point.snr >= max(LEVELS):
            return


def _bytes_at(level: float, points: list[Point]) -> float:
    """Interpolates in the logarithm of the bytes. NaN where the curve does not pass the level."""
    rising = [p for p in points if not any(q.nbytes < p.nbytes and q.snr >= p.snr for q in points)]
    sizes, snrs = zip(*sorted((p.nbytes, p.snr) for p in rising), strict=True)
    return float(np.exp(np.interp(level, snrs, np.log(sizes), left=np.nan, right=np.nan)))


def _print_equal_error(found: Mapping[str, Curves]) -> None:
    """Sets the best effort against each other codec, and against NNCodec's better setting."""

    def gains(curves: Curves, peer: str) -> list[float]:
        own = [points for name, points in curves.items() if name.startswith(peer)]
        return [
            float(np.fmin.reduce([_bytes_at(level, points) for points in own], initial=np.nan))
            / _bytes_at(level, curves["shoestring, best"])
            for level in LEVELS
        ]

    def text(gain: float) -> str:
        return "" if math.isnan(gain) else f"{gain:.2f}×"

    def mean(values: Iterable[float]) -> float:
        return statistics.geometric_mean([x for x in values if not math.isnan(x)] or [math.nan])

    def summary(values: list[float]) -> str:
        count = sum(not math.isnan(x) for x in values)
        return text(mean(values)) + (f" (of {count})" if count < len(values) else "")

    others = ("shoestring, fast", "PowerSGD", "top-k")
    print_table(
        ["Bytes over best's", *(f"NNCodec at {level} dB" for level in LEVELS), *others],
        (
            [name, *map(text, gains(curves, "NNCodec"))]
            + [summary(gains(curves, peer)) for peer in others]
            for name, curves in found.items()
        ),
    )
    known = [x for curves in found.values() for x in gains(curves, "NNCodec") if not math.isnan(x)]
    if known:
        print(f"NNCodec's over best's, geometric mean of {len(known)}: {text(mean(known))}\n")


def _draw(found: Mapping[str, Curves]) -> Figure:
    rows = len(found) // 2 + 1
    figure = Figure(figsize=(10, 3 * rows), layout="constrained")
    panels = list(figure.subplots(rows, 2).flat)
    for axes, (name, curves) in zip(panels, found.items(), strict=False):
        draw_curves(axes, name, {k: [(p.nbytes, p.snr) for p in v] for k, v in curves.items()})
        axes.set_ylim(0, 40)
    for axes in panels[len(found) :]:
        axes.set_axis_off()
    panels[len(found)].legend(*panels[0].get_legend_handles_labels(), loc="center")
    return figure
