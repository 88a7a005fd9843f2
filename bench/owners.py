"""How evenly `place` shares out the blocks of real models, and how fast."""

import json
import statistics
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from shoestring.placement import place
from tables import print_table

_MODELS = Path(__file__).parents[1] / "tests" / "vectors" / "placement.json"


def report() -> None:
    """Prints each largest load over its lower bound, as bytes / work / state."""
    models = json.loads(_MODELS.read_text())["models"]

    def row(model: Any, ranks: int, times: int = 1) -> list[str]:
        shapes = [shape for shape, count in model["blocks"] for _ in range(times * count)]
        work = partial(place, shapes, ranks, limit=model["limit"], min_axes=64)
        ours, greedy = (
            " / ".join(f"{x:.2f}" for x in p.excess) for p in (work(), work(method="greedy"))
        )
        seconds = statistics.median(timeit.repeat(work, number=1, repeat=3))
        name = model["model"] + (f" × {times}" if times > 1 else "")
        return [
            name,
            str(model["limit"]),
            str(ranks),
            f"{len(shapes):,}",
            greedy,
            ours,
            f"{seconds:.2f}",
        ]

    rows = [row(model, result["ranks"]) for model in models for result in model["results"]]
    rows.append(
        row(max(models, key=lambda model: sum(n for _, n in model["blocks"])), 64, times=10)
    )
    print_table(["Model", "Limit", "Ranks", "Blocks", "Greedy", "Balanced", "Seconds"], rows)
