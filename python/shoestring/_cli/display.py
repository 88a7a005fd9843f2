"""Tables and progress bars, through rich."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from shoestring._cli.terminal import printable


def console(*, stderr: bool = False) -> Console:
    """Gives a console that prints users' text as it is, and wraps no line in a pipe."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 10_000
    return plain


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
