"""Text and progress for a person at a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from shoestring._quantities import format_size


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot move the cursor or start a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console(*, stderr: bool = False) -> Console:
    """Gives a console that prints users' text as it is, and wraps no line in a pipe."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 10_000
    return plain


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


def plain_table() -> Table:
    """Gives a table with a rule under its headings, and no other lines."""
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


class Steps:
    """A bar that names the step under way and counts those done."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)
        self._started = 0

    def start(self, description: str) -> None:
        """Counts the step before as done."""
        self._progress.update(
            self._task, description=printable(description), completed=self._started
        )
        self._started += 1

    def reach(self, share: float) -> None:
        """Shows how far the step under way has come."""
        self._progress.update(self._task, completed=self._started - 1 + share)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None] | None]:
    """As `steps`, for one step. Gives a function that takes the share done, if there is a bar."""
    if not sys.stderr.isatty():
        yield None
        return
    with steps(1) as progress:
        progress.start(description)
        yield progress.reach


@contextmanager
def steps(total: int) -> Iterator[Steps]:
    """Shows a progress bar on standard error, if that is a terminal, until the block ends."""
    errors = console(stderr=True)
    with Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    ) as progress:
        yield Steps(progress, total)
