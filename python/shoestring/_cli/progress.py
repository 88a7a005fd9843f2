"""A progress bar for commands that scripts often run, and that so must start quickly."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function for the share that is done, which a terminal shows on standard error."""
    if not sys.stderr.isatty():
        yield lambda _share: None  # Python handles SIGTERM only while it runs code of its own.
        return
    from shoestring._cli.display import steps  # A script need not wait for rich.

    with steps(1) as progress:
        progress.start(description)
        yield progress.reach
