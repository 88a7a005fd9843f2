"""Measures shoestring beside its peers on real updates. `make bench` runs this."""

import os

# One thread for every peer too. This must come before NumPy and torch are imported.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
from collections.abc import Iterator
from pathlib import Path

import accuracy
import checkpoint
import corpus
import memory
import named
import patches
import speed
import sweeps
from corpus.update import Update, read

PARTS = (
    "bytes",
    "peers",
    "speed",
    "named",
    "scaling",
    "memory",
    "patches",
    "checkpoint",
    "training",
)
STEPS = ("distilgpt2_small_step", "distilgpt2_step")
BUILD = Path(__file__).parents[1] / "build"


def main() -> None:
    """Prints each part as Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--updates", nargs="+", choices=corpus.RECIPES, help="of the corpus")
    parser.add_argument("--model", nargs="+", type=Path, help="float32 models or updates instead")
    parser.add_argument("--base", type=Path, help="the model before those")
    parser.add_argument("--repeats", type=int, default=9, help="of each timing")
    parser.add_argument("--plot", type=Path, default=BUILD / "bytes.png")
    flags = parser.parse_args()

    def updates(*usual: str) -> Iterator[Update]:
        if flags.model:
            return (read(path, flags.base) for path in flags.model)
        return corpus.load(flags.updates or usual, BUILD / "corpus")

    BUILD.mkdir(exist_ok=True)
    if "bytes" in flags.only:
        sweeps.report(updates(*(name for name in corpus.RECIPES if name not in STEPS)), flags.plot)
    for update in updates("resnet50", "distilgpt2") if "peers" in flags.only else ():
        sweeps.report_near_100x(update, flags.repeats)
    for update in updates("wide_mlp") if {"speed", "named", "memory"} & set(flags.only) else ():
        print(f"{update.name}, {update.nbytes / 1e6:.1f} MB:\n")
        if "speed" in flags.only:
            speed.report(update, flags.repeats)
        if "named" in flags.only:
            named.report(update, flags.repeats)
        if "memory" in flags.only:
            memory.report(update)
    if "scaling" in flags.only:
        speed.report_scaling(flags.repeats)
    if "patches" in flags.only and (steps := list(updates(*STEPS))):
        patches.report(steps, flags.repeats)
    if "checkpoint" in flags.only:
        checkpoint.report(BUILD)
    if "training" in flags.only:
        accuracy.report()


if __name__ == "__main__":
    main()
