"""Planning which activations to keep and which to compute again, within a budget of bytes."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeAlias

from shoestring import _core
from shoestring._arguments import count, real, size, text_of
from shoestring._errors import Error

__all__ = ["Chain", "Plan", "Replay", "Schedule", "plan", "simulate", "tradeoff"]

_Mode: TypeAlias = Literal["auto", "exact", "fast"]
_IS_EXACT = {"auto": None, "exact": True, "fast": False}


@dataclass(frozen=True)
class Chain:
    """Stages 0 to n - 1, and the loss as stage n. Sizes are in bytes, and times in any one unit.

    Attributes:
        ftime: Each stage's forward time; n values.
        btime: Its backward time; n + 1.
        x: Its input, and also that input's gradient; n + 1.
        xbar: All that the stage before it keeps for backward, this input included; n + 1.
        ftmp: Its forward scratch; n.
        btmp: Its backward scratch, the gradient that it makes included; n + 1.
    """

    ftime: Sequence[float]
    btime: Sequence[float]
    x: Sequence[int]
    xbar: Sequence[int]
    ftmp: Sequence[int]
    btmp: Sequence[int]

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _numbers(field.name, getattr(self, field.name)))
        _to_core(self)


class Schedule:
    """Operations in order, as text such as "CF_0 Fe_1 L B_1 Fe_0 B_0" or as a list of their names.

    Square brackets, or a list or a Schedule within the list, nest. It is immutable. `str` and
    iteration give the operations flat.
    """

    def __init__(self, ops: "str | Iterable[Any]" = "") -> None:
        try:
            self._schedule = _core.Schedule.parse(_text_of(ops))
        except RecursionError:
            raise Error("the schedule's lists are nested too deeply") from None

    def makespan(self, chain: Chain | None = None) -> float:
        """Gives the time of all but the loss. With no chain, each pass of a stage counts 1."""
        return self._schedule.makespan(None if chain is None else _to_core(chain))

    def shifted(self, by: int) -> "Schedule":
        """Adds to every stage's number."""
        if not isinstance(by, numbers.Integral) or abs(int(by)) >= 2**32:
            raise Error(f"a schedule is shifted by a whole number of 32 bits, not {by!r}")
        return _wrapped(self._schedule.shifted(int(by)))

    def without_leading_write(self) -> "Schedule":
        """Drops the first element if it is a WM, and not a nested schedule."""
        return _wrapped(self._schedule.without_leading_write())

    def without_suffix(self) -> "tuple[Schedule, int | None]":
        """Removes the Fe's just before L and their B's after it. Also gives their first stage."""
        rest, start = self._schedule.without_suffix()
        return _wrapped(rest), start

    def __iter__(self) -> Iterator[str]:
        return iter(str(self).split())

    def __str__(self) -> str:
        return self._schedule.text()

    def __repr__(self) -> str:
        return f"Schedule({self._schedule.nested_text()!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self._schedule.nested_text(),)


@dataclass(frozen=True)
class Plan:
    """A schedule that has been replayed.

    Attributes:
        peak: Its memory in bytes.
        time: Its time, the loss included.
        overhead: The share of time on top of that with no recomputation.
        mode: The planner that ran.
        slot_bytes: What that planner rounded sizes up to.
    """

    chain: Chain
    schedule: Schedule
    peak: int
    time: float
    overhead: float
    mode: Literal["exact", "fast"]
    slot_bytes: int


class Replay(NamedTuple):
    """A schedule's peak and time; for each operation, when it ends and the bytes while it runs."""

    peak: int
    time: float
    ends: list[float]
    nbytes: list[int]


def plan(chain: Chain, budget: int | str, *, mode: _Mode = "auto", slots: int = 500) -> Plan:
    """Gives the fastest persistent schedule that it finds within the budget.

    Args:
        chain: The stages.
        budget: In bytes or like "2GB". It includes `chain.x[0]`.
        mode: "auto" is "exact" up to 500 stages, and "fast" beyond.
        slots: How finely the budget is cut. Time and memory grow in proportion.

    Raises:
        BudgetTooSmall: Its `minimum` is the least that works.
    """
    found = _core.plan(_to_core(chain), size("budget", budget), *_options(mode, slots))
    schedule, peak, time, overhead, is_exact, unit = found
    ran: Literal["exact", "fast"] = "exact" if is_exact else "fast"
    return Plan(chain, _wrapped(schedule), peak, time, overhead, ran, unit)


def tradeoff(chain: Chain, *, mode: _Mode = "auto", slots: int = 500) -> list[tuple[int, float]]:
    """Gives peaks and times, from the least budget to that of no recomputation."""
    return _core.tradeoff(_to_core(chain), *_options(mode, slots))


def simulate(chain: Chain, schedule: Schedule | str) -> Replay:
    """Replays a schedule. Raises `Error` if it cannot run, or leaves anything behind."""
    schedule = schedule if isinstance(schedule, Schedule) else Schedule(schedule)
    return Replay(*_core.simulate(_to_core(chain), schedule._schedule))


def _options(mode: str, slots: int) -> tuple[bool | None, int]:
    if not isinstance(mode, str) or mode not in _IS_EXACT:
        raise Error(f"unknown mode {mode!r}; choose from {', '.join(_IS_EXACT)}")
    return _IS_EXACT[mode], count("slots", slots)


def _numbers(name: str, values: Any) -> tuple[Any, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise Error(f"{name} must be a list of numbers, not {type(values).__name__}")
    reals = tuple(real(f"{name}[{i}]", value) for i, value in enumerate(values))
    if name.endswith("time"):
        return reals
    for i, number in enumerate(reals):
        if not math.isfinite(number) or number % 1 or abs(number) >= 2**63:
            raise Error(f"{name}[{i}] is {number}, but must be a whole number of bytes")
    return tuple(map(int, reals))


def _to_core(chain: Chain) -> _core.Chain:
    if not isinstance(chain, Chain):
        raise Error(f"expected a Chain, not {type(chain).__name__}")
    return _core.Chain(chain.ftime, chain.btime, chain.x, chain.xbar, chain.ftmp, chain.btmp)


def _text_of(ops: Any) -> str:
    if isinstance(ops, Schedule):
        return ops._schedule.nested_text()
    if isinstance(ops, str) or not isinstance(ops, Iterable):
        return text_of(ops)
    return " ".join(_text_of(op) if isinstance(op, str) else f"[{_text_of(op)}]" for op in ops)


def _wrapped(core: _core.Schedule) -> Schedule:
    schedule = Schedule()
    schedule._schedule = core
    return schedule
