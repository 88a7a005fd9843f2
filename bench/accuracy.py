"""What a budget costs in a trained model's accuracy."""

from functools import partial

import numpy as np

from shoestring._demo import fashion_mnist, federated
from tables import print_table

SEEDS = (0, 1, 2)


def report() -> None:
    """Prints the demo's score for several splits of the data."""
    train, test = fashion_mnist.load(fashion_mnist.find(announce=print))

    def scores(up: float | None, down: float | None) -> list[float]:
        run = partial(federated.train, train, test, rounds=30, ratio=up, downlink_ratio=down)
        return [100 * federated.score(list(run(seed=seed))) for seed in SEEDS]

    plain = scores(None, None)

    def row(up: float | None, down: float | None) -> list[str]:
        found = scores(up, down) if up else plain
        ratios = (f"{ratio:g}×" if ratio else "whole" for ratio in (up, down))
        return [*ratios, *(f"{s:.2f}%" for s in found), f"{np.mean(plain) - np.mean(found):.2f}"]

    headings = ["Uplink", "Downlink", *(f"Seed {seed}" for seed in SEEDS), "Mean points lost"]
    settings = [(None, None), (100, None), (300, None), (1000, None), (100, 100), (300, 300)]
    print_table(headings, (row(*setting) for setting in settings))
