"""Choosing tensors by their names."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TypeAlias

from shoestring._errors import Error

Patterns: TypeAlias = str | Iterable[str] | Callable[[str], bool]


class Selection:
    """Names, patterns such as "layers.0.*", or a function that tells of each name."""

    def __init__(self, argument: str, patterns: Patterns) -> None:
        self._argument = argument
        if isinstance(patterns, Iterable):
            patterns = [patterns] if isinstance(patterns, str) else [*patterns]
        is_text = isinstance(patterns, list) and all(isinstance(x, str) for x in patterns)
        if not is_text and not callable(patterns):
            raise Error(f"{argument} must be names, patterns or a function, not {patterns!r:.60}")
        self._patterns = patterns

    def of(self, names: list[str]) -> list[str]:
        """Gives those that it chooses. A pattern that matches none is an error."""
        if callable(self._patterns):
            return [*filter(self._patterns, names)]
        chosen, known = set(), set(names)
        for pattern in self._patterns:
            found = [pattern] if pattern in known else [x for x in names if fnmatchcase(x, pattern)]
            if not found:
                example = f", such as {names[0]!r}" if names else ""
                raise Error(f"{self._argument} has {pattern!r}, which matches no tensor{example}")
            chosen.update(found)
        return [name for name in names if name in chosen]
