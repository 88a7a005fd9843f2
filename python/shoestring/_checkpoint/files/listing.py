"""What a folder holds."""

import fnmatch
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shoestring._checkpoint.errors import changed_error
from shoestring._checkpoint.files.inputs import Stamp, stamp_of


@dataclass
class Listing:
    """A folder's entries by their paths within it, in order. A mode is the permission bits."""

    files: dict[str, int] = field(default_factory=dict)  # their modes
    folders: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # their targets
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of the files
    followed_links: list[str] = field(
        default_factory=list
    )  # files that are links out of the folder
    dangling_links: list[str] = field(default_factory=list)  # links that lead to nothing in it
    absolute_links: list[str] = field(default_factory=list)  # links that lead into it from outside
    special_files: list[str] = field(default_factory=list)  # pipes, sockets and devices

    def size_of(self, name: str) -> int:
        """Gives the size of one of the files."""
        return self.stamps[name][1]


class Exclusions:
    """Shell patterns. One with a slash must match a whole path, and any other a name."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self.unused = list(dict.fromkeys(patterns))
        self.left_out: dict[str, None] = {}

    def __call__(self, path: str) -> bool:
        """Says whether to leave this out, with all that is in it."""
        matching = [pattern for pattern in self._patterns if _matches(path, pattern)]
        if matching:
            self.unused = [pattern for pattern in self.unused if pattern not in matching]
            self.left_out[path] = None
        return bool(matching)


def list_folder(
    root: Path,
    skips: Callable[[str], bool] = lambda _: False,
    *,
    is_strict: bool = True,
    follows: bool = True,
) -> Listing:
    """Walks everything, hidden or not. Unless it is strict, it passes over unreadable folders.

    If it follows links, one to a file outside the folder counts as that file.
    """
    listing, real_root = Listing(), root.resolve() if follows else None
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        try:
            with os.scandir(root / prefix) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError:
            if is_strict or not prefix:
                raise
            continue
        for entry in entries:
            name = prefix + entry.name
            if not skips(name):
                _add(listing, name, entry, real_root)
        waiting += [
            f"{prefix}{e.name}/" for e in entries[::-1] if prefix + e.name in listing.folders
        ]
    return listing


def verify_listing(root: Path, before: Listing, skips: Callable[[str], bool]) -> None:
    """Raises if anything has come, gone or changed, as when a trainer is still saving."""
    now = list_folder(root, skips)
    differing = (before.stamps.items() ^ now.stamps.items()) | (
        before.links.items() ^ now.links.items()
    )
    if differing:
        raise changed_error(root / min(name for name, _ in differing))


def _add(listing: Listing, name: str, entry: os.DirEntry[str], real_root: Path | None) -> None:
    if entry.is_symlink():
        path = Path(entry.path)
        target = os.readlink(path)  # noqa: PTH115 - a Path would tidy it
        is_inside = real_root is None or Path(os.path.realpath(path)).is_relative_to(real_root)
        # The hub's cache is all links to files elsewhere, which a receiver does not have.
        if is_inside or not path.is_file():
            listing.links[name] = target
            if not is_inside:
                listing.dangling_links.append(name)
            elif os.path.normpath(Path(name).parent / target).startswith(("/", "../")):
                listing.absolute_links.append(name)
            return
        listing.followed_links.append(name)
    status = entry.stat()
    if stat.S_ISREG(status.st_mode):
        listing.files[name] = status.st_mode & 0o777
        listing.stamps[name] = stamp_of(status)
    elif stat.S_ISDIR(status.st_mode):
        listing.folders[name] = status.st_mode & 0o777
    else:
        listing.special_files.append(name)


def _matches(path: str, pattern: str) -> bool:
    pattern = pattern.rstrip("/")
    if "/" not in pattern:
        return fnmatch.fnmatchcase(path.rpartition("/")[2], pattern)
    pattern = pattern.removeprefix("./").removeprefix("/")
    return any(fnmatch.fnmatchcase(path, each) for each in (pattern, pattern.removeprefix("**/")))
