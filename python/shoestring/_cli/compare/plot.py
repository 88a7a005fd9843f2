"""Error against bytes."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

# For each codec, its points of bytes and SNR.
Curves = Mapping[str, Sequence[tuple[int, float]]]


def draw(title: str, curves: Curves) -> Figure:
    """Gives a figure of one update."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    draw_curves(axes, title, curves)
    for text in figure.legend(loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure


def draw_curves(axes: Axes, title: str, curves: Curves) -> None:
    """Draws a line for each codec, and an upright one where it is exact."""
    for index, (codec, points) in enumerate(curves.items()):
        lossy = sorted(point for point in points if math.isfinite(point[1]))
        if lossy:
            style = ".-" if len(lossy) > 1 else "osD^v"[index % 5]
            axes.plot(*zip(*lossy, strict=True), style, color=f"C{index}", label=codec)
        if exact := [nbytes for nbytes, snr in points if snr == math.inf]:
            axes.axvline(min(exact), linestyle=":", color=f"C{index}", label=f"{codec}: exact")
    if all(snr == math.inf for points in curves.values() for _, snr in points):
        axes.set_yticks([])
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="bytes", xscale="log", ylabel="signal-to-noise ratio in dB")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
