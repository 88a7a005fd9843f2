"""The errors that several parts of reading and writing checkpoints share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoestring._errors import CorruptPacket, Error


def changed_error(path: Path) -> Error:
    """Gives the error for an input that was written to while it was read."""
    return Error(f"{path} changed while it was being read; try again once nothing writes to it")


def malformed_error() -> CorruptPacket:
    """Gives the error for a manifest that makes no sense."""
    return CorruptPacket("the packet's description of its files is malformed")


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Puts the file's name in front of any error, which keeps its class."""
    try:
        yield
    except Error as error:
        error.args = (f"{path}: {error}",)
        raise
