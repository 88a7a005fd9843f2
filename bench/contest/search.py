"""Finding each method's best learning rate, with every run kept so that a contest can resume."""

import json
from pathlib import Path
from typing import NamedTuple

from contest.tasks import TASKS
from contest.training import Run, train

SEEDS = (0, 1, 2)

# Rates are a task's times a power of the root of 2. A search starts from these powers.
_FIRST_POWERS = {"DiLoCo": -1, "DeMo": -1}


class Entry(NamedTuple):
    """One method on one task."""

    task: str
    method: str
    ratio: float | None = None


class Result(NamedTuple):
    """The best rate, and what `train` gave at it for each seed."""

    rate: float
    runs: list[dict[str, float]]


def kept(run: Run, folder: Path) -> dict[str, float]:
    """As `train`, unless the folder has the result already."""
    path = folder / ("_".join(map(str, run)) + ".json")
    if not path.exists():
        path.write_text(json.dumps(train(run)))
    figures: dict[str, float] = json.loads(path.read_text())
    return figures


def best_of(entry: Entry, folder: Path) -> Result:
    """Moves the first seed's rate until both of its neighbours are worse."""

    def run_at(power: int, seed: int = 0) -> Run:
        return Run(*entry, round(TASKS[entry.task].rate * 2 ** (power / 2), 6), seed)

    def loss_at(power: int) -> float:
        return kept(run_at(power), folder)["loss"]

    power = _FIRST_POWERS.get(entry.method, 0)
    for direction in (1, -1):
        while loss_at(power + direction) < loss_at(power):
            power += direction
    return Result(run_at(power).rate, [kept(run_at(power, seed), folder) for seed in SEEDS])
