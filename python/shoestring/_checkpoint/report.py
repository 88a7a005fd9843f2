"""What packing or unpacking a path has to tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shoestring._errors import Error

Progress: TypeAlias = Callable[[float], object]


@dataclass(frozen=True)
class PathReport:
    """What `pack_path` or `unpack_path` did.

    Attributes:
        files: The size of each file that was packed or written, by its path within the folder.
        links: The target of each symbolic link, by its path within the folder.
        packet_nbytes: The size of the packet.
        notes: Sentences for a person to read, such as on what was left out.

    Examples:
        >>> import pathlib, shoestring
        >>> pathlib.Path("run").mkdir()
        >>> for name in "config.json", "train.log":
        ...     _ = pathlib.Path("run", name).write_text("{}")
        >>> report = shoestring.pack_path("run", "run.shoe", exclude="*.log")
        >>> report.files, report.nbytes, report.notes
        ({'config.json': 2}, 2, ["left out: 'train.log'"])
    """

    files: dict[str, int]
    links: dict[str, str]
    packet_nbytes: int
    notes: list[str]

    @property
    def nbytes(self) -> int:
        """The size of all the files together."""
        return sum(self.files.values())


def check_progress(progress: object) -> None:
    """Raises unless it is a function or None."""
    if progress is not None and not callable(progress):
        raise Error(f"progress must be a function that takes the share done, not {progress!r:.60}")


def byte_counter(progress: Progress | None, total: int) -> Callable[[int], object] | None:
    """Gives a function that takes the bytes that are done since its last call."""
    done = 0

    def count(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(min(done / max(total, 1), 1))

    return count if progress else None


def list_in_note(what: str, items: Sequence[str], *, most: int | None = None) -> list[str]:
    """Gives a note that lists the items, if there are any."""
    shown = items[:most]
    more = f" and {len(items) - len(shown):,} more" if len(shown) < len(items) else ""
    return [f"{what}: {', '.join(shown)}{more}"] if items else []
