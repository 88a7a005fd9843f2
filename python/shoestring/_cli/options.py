"""The flags that several commands share."""

from pathlib import Path

import click

from shoestring._quantities import parse_size

PATH = click.Path(path_type=Path, readable=False)

base_option = click.option(
    "--base", type=PATH, metavar="MODEL", help="The model that both ends hold."
)
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="By default, one for each CPU."
)
limit_option = click.option(
    "--max-decoded-bytes",
    type=parse_size,
    metavar="SIZE",
    help="The most that a packet may unpack to beyond what the base has. By default 8GiB, or for "
    "`unpack` a thousand times the packet if that is more.",
)
model_output_option = click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),
    metavar="MODEL",
    required=True,
    help="The model to write.",
)
