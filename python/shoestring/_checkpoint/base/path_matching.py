"""Finding a file's counterpart in a base whose paths have other numbers or lie deeper."""

import re
from collections.abc import Iterable, Iterator

from shoestring._checkpoint.model.weights import natural_order

_NUMBER = re.compile(r"[0-9]+")
_MOST_NUMBERS = 8  # that are tried as the step's


class PathMatcher:
    """Searches the base's paths. Among those that fit equally, the latest step wins."""

    def __init__(self, paths: Iterable[str]) -> None:
        ordered = sorted(paths, key=natural_order)
        self._by_pattern = {pattern: path for path in ordered for pattern in _patterns(path)}
        self._by_ending = {ending: path for path in ordered for ending in _endings(path)}

    def find(self, path: str) -> str | None:
        """Gives the likeliest match, which is a guess unless it is the same path."""
        found = [
            *map(self._by_pattern.get, _patterns(path)),
            *map(self._by_ending.get, _endings(path)),
        ]
        return next((each for each in found if each is not None), None)


def _patterns(path: str) -> Iterator[str]:
    """The path, and then the path with a blank for what may be the step, so that a rank's stays."""
    yield path
    numbers = list(_NUMBER.finditer(path))[:_MOST_NUMBERS]
    for number in numbers:
        yield f"{path[: number.start()]}\0{path[number.end() :]}"
    for digits in dict.fromkeys(number[0] for number in numbers):
        yield re.sub(f"(?<![0-9]){digits}(?![0-9])", "\0", path)
    folder, slash, name = path.rpartition("/")
    yield _NUMBER.sub("\0", folder) + slash + name


def _endings(path: str) -> list[str]:
    """Gives the path without ever more of its leading folders."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]
