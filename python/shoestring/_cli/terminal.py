"""Lines of text for a person at a terminal."""

from collections.abc import Iterable, Mapping

import click

from shoestring._cli.quantities import format_size


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot move the cursor or start a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str, *, stderr: bool = False) -> None:
    """Prints one line."""
    click.echo(printable(message), err=stderr)


def say_notes(notes: Iterable[str]) -> None:
    """Prints each on standard error."""
    for note in notes:
        say(f"note: {note}", stderr=True)


def say_files(files: Mapping[str, int | None], links: Mapping[str, str]) -> None:
    """Prints a line for each, with its size or its target."""
    for name, nbytes in files.items():
        say(f"{'' if nbytes is None else format_size(nbytes):>9}  {name}")
    for name, target in links.items():
        say(f"{'link':>9}  {name} -> {target}")
