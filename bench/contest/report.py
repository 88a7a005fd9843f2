"""The contest's tables, and its plot of loss against bytes."""

import os
import statistics
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from matplotlib.figure import Figure

from contest.search import Entry, Result, best_of
from contest.tasks import TASKS
from tables import print_table

_RATIOS = (100, 1000, 3285, 6570)
_MARKERS = {
    "PowerSGD": "P",
    "DiLoCo": "s",
    "DeMo": "v",
    "SparseLoCo": "D",
    "our DiLoCo": "^",
}
_ROWS = [
    ("all-reduce", None),
    *((name, None) for name in _MARKERS),
    *(("Sync", r) for r in _RATIOS),
]


def report(folder: Path, plot: Path) -> None:
    """Runs what the folder does not have yet, with one process for each CPU."""
    folder.mkdir(exist_ok=True)
    entries = [Entry(task, *row) for task in TASKS for row in _ROWS]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        results = dict(
            zip(entries, pool.map(partial(best_of, folder=folder), entries), strict=True)
        )
    _print(results)
    _plot(results, plot)


def _mean(result: Result, figure: str = "loss") -> float:
    return statistics.fmean(run[figure] for run in result.runs)


def _print(results: Mapping[Entry, Result]) -> None:
    def loss(entry: Entry) -> str:
        losses = [run["loss"] for run in results[entry].runs]
        return f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"

    def rate_and_ratio(entry: Entry) -> str:
        return f"{1000 * results[entry].rate:.2g}, {_mean(results[entry], 'ratio'):,.0f}×"

    def lag_and_excess(entry: Entry) -> str:
        excess = _mean(results[entry]) / _mean(results[entry._replace(ratio=_RATIOS[0])]) - 1
        return f"{_mean(results[entry], 'lag'):,.0f}, {excess:+.1%}"

    titles = [task.title for task in TASKS.values()]
    for title, cell, rows in (
        ("Held-out loss", loss, _ROWS),
        ("Learning rate × 1000, and ratio", rate_and_ratio, _ROWS),
        ("Lag, and loss", lag_and_excess, _ROWS[1 - len(_RATIOS) :]),
    ):
        lines = [
            [
                f"{name} at {ratio:,}×" if ratio else name,
                *(cell(Entry(task, name, ratio)) for task in TASKS),
            ]
            for name, ratio in rows
        ]
        print_table([title, *titles], lines)


def _plot(results: Mapping[Entry, Result], path: Path) -> None:
    figure = Figure((13, 3.3), layout="constrained")
    panels = figure.subplots(1, len(TASKS))
    for axes, (task, about) in zip(panels, TASKS.items(), strict=True):
        plain = _mean(results[Entry(task, "all-reduce")])
        axes.axhline(plain, color="gray", linestyle="--", label="all-reduce, uncompressed")
        ours = [_mean(results[Entry(task, "Sync", ratio)]) for ratio in _RATIOS]
        budgets = [1 / ratio for ratio in _RATIOS]  # It may send less.
        axes.plot(budgets, ours, "o-", label="shoestring's Sync", color="black")
        for name, marker in _MARKERS.items():
            result, label = results[Entry(task, name)], name.replace("our", "shoestring's")
            axes.plot(1 / _mean(result, "ratio"), _mean(result), marker, label=label)
        axes.set(title=f"{about.title}, {about.ranks} ranks", xscale="log")
    panels[0].set_ylabel("Held-out loss")
    figure.supxlabel(
        "Bytes that a rank sends for each step, as a share of the model's", size="medium"
    )
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False
    )
    figure.savefig(path, dpi=90)
