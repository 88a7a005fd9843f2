"""`shoestring follow`."""

from pathlib import Path

import click

from shoestring._checkpoint.mirror import Mirror
from shoestring._cli.options import PATH, threads_option
from shoestring._cli.quantities import format_size
from shoestring._cli.terminal import say, say_notes


@click.command()
@click.argument("store")
@click.option(
    "-o", "--output", type=PATH, metavar="FOLDER", required=True, help="The folder to keep current."
)
@click.option("--once", is_flag=True, help="Write the newest version, and stop.")
@click.option("--until", type=click.IntRange(min=0), metavar="STEP", help="Stop at this step.")
@threads_option
def follow(store: str, output: Path, once: bool, until: int | None, threads: int | None) -> None:
    """Keep a folder on the newest weights in a store, for `from_pretrained`.

    STORE is a folder or a URL such as s3://bucket/run. Each version replaces FOLDER's
    model.safetensors in one step, and is then announced by a line of output. The model's
    config.json is written unless FOLDER has one of yours. Other files, such as a tokenizer's, stay.
    """
    if once and until is not None:
        raise click.UsageError("give at most one of --once and --until")
    mirror = Mirror(store, output, threads)
    if not once and mirror.is_store_empty():
        say(f"waiting for the first version in {mirror.store}", stderr=True)
    while True:
        step, nbytes, notes = mirror.refresh(waits=not once)
        say_notes(notes)
        say(f"step {step}: fetched {format_size(nbytes)}")
        if once or (until is not None and step >= until):
            return
