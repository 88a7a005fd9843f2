"""Measures shoestring beside its peers on a real update. `make bench` runs this."""

import os

# One thread for every peer too. This must come before NumPy and torch are imported.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
from pathlib import Path

import memory
import quality
import speed
import updates
from shoestring._cli.quantities import format_size

PARTS = ("speed", "memory", "bytes", "training")


def main() -> None:
    """Prints each part as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", type=Path, help="a float32 model or update of your own")
    parser.add_argument("--base", type=Path, help="the model before that update")
    parser.add_argument("--repeats", type=int, default=9, help="of each timing")
    flags = parser.parse_args()

    if set(flags.only) != {"training"}:
        update = updates.read(flags.model, flags.base) if flags.model else updates.train()
        print(f"The update: {len(update.new)} tensors, {format_size(update.nbytes)}.\n")
    if "speed" in flags.only:
        speed.report(update, flags.repeats)
    if "memory" in flags.only:
        memory.report(update)
    if "bytes" in flags.only:
        quality.report_bytes(update)
    if "training" in flags.only:
        quality.report_training()


if __name__ == "__main__":
    main()
