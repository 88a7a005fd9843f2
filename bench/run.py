"""Measures shoestring beside its peers on real updates. `make bench` runs this."""

import os

# One thread for every peer too. This must come before NumPy and torch are imported.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import accuracy
import corpus
import links
import memory
import named
import patches
import speed
import sweeps
from corpus.update import Update, read

# Each is a module that is imported only if asked for, since it may need a host that is missing.
PARTS_APART = (
    *("flower_traffic", "flower_memory", "hivemind_drift", "sync_ranks", "sharding", "faults"),
    *(
        "federations",
        "fine_tuning",
        "stores",
        "planner",
        "activations",
        "language_memory",
        "owners",
        "shampoo",
    ),
)
PARTS_ON_CHECKPOINTS = ("trainer", "trainer_sizes", "resuming", "checkpoint")
PARTS = (
    *("bytes", "peers", "speed", "named", "scaling", "memory", "patches"),
    *PARTS_ON_CHECKPOINTS,
    *("training", "contest", "links"),
    *PARTS_APART,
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

    BUILD.mkdir(exist_ok=True)
    # Each part gets a new process. Memory that an earlier one had freed would spare the peers'
    # temporaries their page faults, and make the figures depend on the order.
    for part in flags.only:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(_run, part, flags).result()


def _run(part: str, flags: argparse.Namespace) -> None:
    def updates(*usual: str) -> Iterator[Update]:
        if flags.model:
            return (read(path, flags.base) for path in flags.model)
        return corpus.load(flags.updates or usual, BUILD / "corpus")

    if part == "bytes":
        sweeps.report(updates(*(name for name in corpus.RECIPES if name not in STEPS)), flags.plot)
    for update in updates("resnet50", "distilgpt2") if part == "peers" else ():
        sweeps.report_near_100x(update, flags.repeats)
    for update in updates("wide_mlp") if part in ("speed", "named", "memory") else ():
        print(f"{update.name}, {update.nbytes / 1e6:.1f} MB:\n")
        if part == "memory":
            memory.report(update)
        else:
            (speed if part == "speed" else named).report(update, flags.repeats)
    if part == "scaling":
        speed.report_scaling(flags.repeats)
    if part == "patches" and (steps := list(updates(*STEPS))):
        patches.report(steps, flags.repeats)
    if part in PARTS_ON_CHECKPOINTS:
        _run_on_checkpoints(part, flags.repeats)
    if part == "training":
        accuracy.report()
    if part == "links":
        links.report(BUILD / "links.png")
    if part == "contest":
        importlib.import_module("contest.report").report(BUILD / "contest", BUILD / "contest.png")
    if part in PARTS_APART:
        importlib.import_module(part).report()


def _run_on_checkpoints(part: str, repeats: int) -> None:
    import checkpoint  # These need the hub and the peers.
    import trainer

    reports: dict[str, Callable[[Path], None]] = {
        "trainer": partial(trainer.report, repeats=repeats),
        "trainer_sizes": trainer.report_sizes,
        "resuming": trainer.report_resuming,
        "checkpoint": checkpoint.report,
    }
    reports[part](BUILD)


if __name__ == "__main__":
    main()
