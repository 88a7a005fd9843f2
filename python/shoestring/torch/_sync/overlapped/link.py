"""Choosing a budget from the speed of a link and the time that a step takes."""

import statistics
import time

from shoestring import Error
from shoestring._quantities import split_quantity

_STEPS = 8  # that are timed, with no meeting between them
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BITS = ("bit", "bits", "bit/s", "bits/s", "bps")


def parse_link(link: object) -> float:
    """Gives bytes a second. Only bits are taken, since "Mb" and "MB" are so often mixed up."""
    number, unit = split_quantity(link) if isinstance(link, str) else (None, "")
    units = {prefix + bits: size for prefix, size in _PREFIXES.items() for bits in _BITS}
    if number is None or number <= 0 or unit not in units or str(link).rstrip().endswith("Bps"):
        raise Error(f'link must be a rate in bits, spelt like "50Mbit" or "1 Gbit/s", not {link!r}')
    return float(number) * units[unit] / 8


class StepTimer:
    """Times a run's first steps."""

    def __init__(self) -> None:
        self._last, self._seconds = time.perf_counter(), list[float]()

    def note_step(self) -> bool:
        """Says whether there have been enough."""
        now = time.perf_counter()
        self._seconds.append(now - self._last)
        self._last = now
        return len(self._seconds) >= _STEPS

    def seconds(self) -> float:
        """Gives the usual time of one."""
        return statistics.median_low(self._seconds or [0.0])
