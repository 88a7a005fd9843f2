"""`shoestring unpack`."""

from pathlib import Path

import click

import shoestring
from shoestring._cli.options import (
    PATH,
    base_option,
    limit_option,
    model_output_option,
    threads_option,
)
from shoestring._cli.progress import progress_bar
from shoestring._cli.quantities import format_size
from shoestring._cli.terminal import say, say_notes


@click.command()
@click.argument("packet", type=PATH)
@base_option
@limit_option
@threads_option
@model_output_option
def unpack(
    packet: Path,
    base: Path | None,
    max_decoded_bytes: int | None,
    threads: int | None,
    output: str,
) -> None:
    """Write the file or folder that was packed.

    If the output's extension names another format (.safetensors, .npz, .pt, .pth, .bin or .ckpt),
    the model's tensors are converted to it.
    """
    with progress_bar(f"writing {output}") as progress:
        report = shoestring.unpack_path(
            packet,
            output,
            base,
            max_decoded_bytes=max_decoded_bytes,
            threads=threads,
            progress=progress,
        )
    say_notes(report.notes)
    count = len(report.files)
    say(f"{output}: {format_size(report.nbytes)} in {count:,} file{'s' * (count != 1)}")
