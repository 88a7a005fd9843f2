"""What a budget costs in a trained model's accuracy."""

import numpy as np

from shoestring._demo import fashion_mnist, federated
from tables import print_table

SEEDS = (0, 1, 2)


def report() -> None:
    """Prints the demo's score for several splits of the data."""
    train, test = fashion_mnist.load(fashion_mnist.find(announce=print))

    def scores(ratio: float | None) -> list[float]:
        runs = (federated.train(train, test, rounds=30, seed=seed, ratio=ratio) for seed in SEEDS)
        return [100 * federated.score(list(run)) for run in runs]

    plain = scores(None)

    def row(ratio: float | None) -> list[str]:
        found = scores(ratio) if ratio else plain
        lost = f"{np.mean(plain) - np.mean(found):.2f}"
        return [f"{ratio:g}×" if ratio else "uncompressed", *(f"{s:.2f}%" for s in found), lost]

    headings = ["Uplink", *(f"Seed {seed}" for seed in SEEDS), "Mean points lost"]
    print_table(headings, map(row, (None, 100, 300, 1000)))
