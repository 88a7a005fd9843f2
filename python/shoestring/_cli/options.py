"""What several commands share: flags, and blaming the right file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from shoestring import Error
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
    help="The most that tensors with no base may unpack to. By default 8GiB, or for `unpack` eight "
    "times the packet if that is more.",
)
model_output_option = click.option(
    "-o", "--output", type=PATH, metavar="MODEL", required=True, help="The model to write."
)


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Puts the file's name in front of any error."""
    try:
        yield
    except Error as error:
        raise Error(f"{path}: {error}") from None
