"""`shoestring fingerprint`."""

from pathlib import Path

import click

import shoestring
from shoestring._checkpoint.files.inputs import Inputs
from shoestring._checkpoint.model.reading import read_model
from shoestring._cli.options import PATH, threads_option
from shoestring._cli.terminal import printable


@click.command()
@click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True)
@threads_option
def fingerprint(models: tuple[Path, ...], threads: int | None) -> None:
    """Print each model's fingerprint, by which a packet names its base.

    It is a hash of the tensors' names, dtypes, shapes and values, whatever the file's format.
    """
    for model in models:
        with Inputs() as inputs:
            found = shoestring.fingerprint(read_model(model, inputs), threads=threads)
            inputs.verify()
        click.echo(f"{found}  {printable(str(model))}")
