"""What a budget costs in error, and in a trained model's accuracy."""

import numpy as np

import shoestring
from shoestring._demo import fashion_mnist, federated
from shoestring._demo.network import Weights
from tables import print_table
from updates import Update

SEEDS = (0, 1, 2)


def report_bytes(update: Update) -> None:
    """Prints the signal-to-noise ratio over all tensors at several caps."""

    def energy(arrays: Weights) -> float:
        return sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays.values())

    def row(ratio: float) -> list[str]:
        data = shoestring.pack(update.difference, ratio=ratio, effort="fast")
        found = shoestring.unpack(data)
        error = {name: found[name] - array for name, array in update.difference.items()}
        snr = 10 * np.log10(energy(update.difference) / energy(error))
        filled = len(data) * ratio / update.nbytes
        return [f"{ratio:g}×", f"{len(data):,}", f"{filled:.1%}", f"{snr:.1f}"]

    print_table(["Cap", "Bytes", "Filled", "SNR in dB"], map(row, (2, 8, 32, 100, 300, 1000, 5000)))


def report_training() -> None:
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
    print_table(headings, map(row, (None, 100, 300)))
