"""Every codec on every update, from coarse to fine: bytes, error and time."""

import math
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import rivals
from corpus.update import Update, size_of
from rivals.coded import Encode, Rival
from shoestring._compare.distortion import combined, distortion_of
from shoestring._compare.plot import draw_curves
from shoestring._demo.network import Weights
from tables import print_table
from timing import speeds

LEVELS = (5, 10, 15, 20)  # in dB
_LARGE = 64e6  # bytes, from which speed is reported


class Point(NamedTuple):
    """What one setting came to."""

    nbytes: int
    snr: float
    encode: Encode | None = None


Curves = Mapping[str, list[Point]]


def report(updates: Iterable[Update], plot: Path, repeats: int) -> None:
    """Prints each large update near 100x, then all at equal error, and draws the curves."""
    codecs = list(rivals.installed())
    found: dict[str, Curves] = {}
    for update in updates:
        values = update.difference
        curves = {rival.name: list(_trace(rival, update)) for rival in codecs}
        if size_of(values) >= _LARGE:
            print_table(
                [update.name, "Ratio", "SNR in dB", "Encode MB/s", "Decode MB/s"],
                (_near_100x(name, points, values, repeats) for name, points in curves.items()),
            )
        # The settings would keep the update in memory.
        found[update.name] = {
            name: [Point(point.nbytes, point.snr) for point in points]
            for name, points in curves.items()
        }
    _print_equal_error(found)
    _draw(found).savefig(plot, dpi=100)
    print(f"The curves are in {plot}.\n")


def _trace(rival: Rival, update: Update) -> Iterator[Point]:
    """Stops once it is past both the highest level and 100x."""
    start, values = time.perf_counter(), update.difference
    for encode in rival.sweep(values):
        coded = encode()
        decoded = coded.decode()
        snr = combined(distortion_of(x, decoded[name], None) for name, x in values.items()).snr
        yield Point(coded.nbytes, snr, encode)
        if snr >= max(LEVELS) and coded.nbytes >= size_of(values) / 100:
            break
    print(f"{rival.name} on {update.name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)


def _near_100x(name: str, points: list[Point], values: Weights, repeats: int) -> list[str]:
    nbytes = size_of(values)
    point = min(points, key=lambda point: abs(math.log(100 * point.nbytes / nbytes)))
    assert point.encode is not None
    coded = point.encode()
    encoding, decoding = speeds([point.encode, coded.decode], nbytes, min(repeats, 3))
    return [
        name,
        f"{nbytes / point.nbytes:.0f}×",
        f"{point.snr:.1f}",
        f"{encoding:,.0f}",
        f"{decoding:,.0f}" if coded.decodes_apart else "within encode",
    ]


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

    others = ("shoestring, fast", "PowerSGD", "top-k")
    print_table(
        ["Bytes over best's", *(f"NNCodec at {level} dB" for level in LEVELS), *others],
        (
            [name, *map(text, gains(curves, "NNCodec"))]
            + [text(mean(gains(curves, peer))) for peer in others]
            for name, curves in found.items()
        ),
    )
    overall = mean(gain for curves in found.values() for gain in gains(curves, "NNCodec"))
    print(f"NNCodec's bytes over best's, in geometric mean: {text(overall) or 'missing'}\n")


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
