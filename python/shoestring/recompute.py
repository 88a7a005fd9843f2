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
    """A model as the planner sees it: the times and sizes of stages that run one after another.

    The stages are 0 to n - 1, and the loss is stage n. Sizes are in bytes, and times are in any one
    unit. Under `fit_memory`, a model's own chain is `model.memory_plan.chain`.

    Args:
        ftime: The time of each stage's forward pass; n values.
        btime: The time of each stage's backward pass; n + 1 values.
        x: The size of each stage's input, which is also that of the input's gradient; n + 1 values.
        xbar: Item i is all that stage i - 1 keeps for its backward pass, its output included;
            n + 1 values, of which the first is unused.
        ftmp: The temporary memory of each forward pass; n values.
        btmp: The temporary memory of each backward pass, including the gradient that it makes;
            n + 1 values.

    Raises:
        Error: The lengths do not fit, a number is negative or not finite, or an `xbar` is less
            than its `x`.
        Unsupported: There are over 4,000 stages.

    Examples:
        >>> from shoestring.recompute import Chain
        >>> chain = Chain(ftime=[4], btime=[8, 0], x=[3, 3], xbar=[3, 9], ftmp=[3], btmp=[3, 3])
        >>> chain.xbar
        (3, 9)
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
    """The forward and backward passes of a training step, in order. It is immutable.

    `Fe_i` runs stage i forward and keeps all that its backward pass needs. `CF_i` keeps only the
    stage's input, and `Fn_i` keeps nothing. `L` is the loss, and `B_i` runs stage i backward.

    `str` and iteration give the operations, without any nesting.

    Args:
        ops: The operations, as text with spaces between them or as a list of their names. To nest
            a schedule, put it in square brackets, or put a list or a Schedule into the list.

    Raises:
        Error: An operation is unknown, or the brackets do not match.

    Examples:
        >>> from shoestring.recompute import Schedule
        >>> schedule = Schedule("CF_0 Fe_1 L B_1 [Fe_0 B_0]")
        >>> list(schedule)
        ['CF_0', 'Fe_1', 'L', 'B_1', 'Fe_0', 'B_0']
        >>> schedule.makespan()
        5.0
        >>> print(schedule.shifted(10))
        CF_10 Fe_11 L B_11 Fe_10 B_10
        >>> schedule.without_suffix()
        (Schedule('CF_0 L [Fe_0 B_0]'), 1)
        >>> print(Schedule("WM_0 Fe_0 L B_0").without_leading_write())
        Fe_0 L B_0
    """

    def __init__(self, ops: "str | Iterable[Any]" = "") -> None:
        try:
            self._schedule = _core.Schedule.parse(_text_of(ops))
        except RecursionError:
            raise Error("the schedule's lists are nested too deeply") from None

    def makespan(self, chain: Chain | None = None) -> float:
        """Adds up the times of all operations but the loss.

        Args:
            chain: The stages' times. With None, each pass of a stage counts as 1.

        Returns:
            The total time.

        Raises:
            Error: The schedule has a stage that the chain lacks.
        """
        return self._schedule.makespan(None if chain is None else _to_core(chain))

    def shifted(self, by: int) -> "Schedule":
        """Renumbers the stages.

        Args:
            by: What to add to every stage's number.

        Returns:
            A new schedule.

        Raises:
            Error: A stage's number would be negative, or would not fit 32 bits.
        """
        if not isinstance(by, numbers.Integral) or abs(int(by)) >= 2**32:
            raise Error(f"a schedule is shifted by a whole number of 32 bits, not {by!r}")
        return _wrapped(self._schedule.shifted(int(by)))

    def without_leading_write(self) -> "Schedule":
        """Drops the first operation if it is a `WM` marker that is not inside a nested schedule.

        Returns:
            A new schedule.
        """
        return _wrapped(self._schedule.without_leading_write())

    def without_suffix(self) -> "tuple[Schedule, int | None]":
        """Removes the last stages, which plain autograd can run because they recompute nothing.

        Those are the `Fe` operations just before `L`, and their `B` operations just after it.

        Returns:
            The rest of the schedule, and the first stage that was removed, or None if none was.

        Raises:
            Error: There is no `L`, or the `B` operations after it do not match.
        """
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
    """A schedule that fits a budget, with what it costs.

    Attributes:
        chain: The stages that it was made for.
        schedule: The passes to run.
        peak: The most memory that it holds at once, in bytes.
        time: Its time, the loss included.
        overhead: Its extra time, as a share of the time with no recomputation.
        mode: Which planner made it.
        slot_bytes: That planner rounded sizes up to multiples of this.
        partial: The stages that keep only their dear part, and recompute the rest just before their
            backward pass. The schedule shows them as kept, and `peak` and `time` count them truly.

    Examples:
        >>> from shoestring.recompute import Chain, plan
        >>> chain = Chain([4, 4], [8, 8, 0], [3, 3, 3], [3, 9, 9], [3, 3], [3, 3, 3])
        >>> found = plan(chain, budget=22)
        >>> found.peak, found.time, round(found.overhead, 2), found.mode
        (21, 28.0, 0.17, 'exact')
    """

    chain: Chain
    schedule: Schedule
    peak: int
    time: float
    overhead: float
    mode: Literal["exact", "fast"]
    slot_bytes: int
    partial: tuple[int, ...] = ()


class Replay(NamedTuple):
    """The memory and time of a schedule, as `simulate` works them out.

    Attributes:
        peak: The most memory that is held at once, in bytes.
        time: The whole time, the loss included.
        ends: For each operation, the time at which it ends.
        nbytes: For each operation, the memory that is held while it runs.

    Examples:
        >>> from shoestring.recompute import Chain, simulate
        >>> chain = Chain([4], [8, 0], [3, 3], [3, 9], [3], [3, 3])
        >>> simulate(chain, "Fe_0 L B_0").ends
        [4.0, 4.0, 12.0]
    """

    peak: int
    time: float
    ends: list[float]
    nbytes: list[int]


def plan(
    chain: Chain,
    budget: int | str,
    *,
    mode: _Mode = "auto",
    slots: int = 500,
    dear_parts: Iterable[tuple[int, float] | None] = (),
) -> Plan:
    """Finds the fastest schedule whose memory stays within a budget.

    It considers only persistent schedules, in which a stored value stays until its backward pass.

    Args:
        chain: The stages.
        budget: The most memory to hold, in bytes or like "2GB". It includes `chain.x[0]`.
        mode: "exact" searches all those schedules. "fast" searches those that recompute no stage
            twice, if one of them fits. "auto" is "exact" up to 500 stages, and "fast" beyond.
        slots: The planner rounds sizes up to multiples of the budget divided by this. Its own time
            and memory grow in proportion.
        dear_parts: For each stage, None or a pair: the bytes of the results that take most of its
            time, and the time to recompute the rest from those. A plan may then keep only those.

    Returns:
        The schedule, with its peak and its time.

    Raises:
        BudgetTooSmall: No schedule fits. Its `minimum` is the least budget that works.
        Unsupported: The planner's own table would take over 2 GiB.

    Examples:
        >>> from shoestring.recompute import Chain, plan
        >>> chain = Chain([4, 4], [8, 8, 0], [3, 3, 3], [3, 9, 9], [3, 3], [3, 3, 3])
        >>> print(plan(chain, budget=22).schedule)
        CF_0 Fe_1 L B_1 Fe_0 B_0
    """
    parts = [
        p and (size("a dear part", p[0]), real("a dear part's time", p[1])) for p in dear_parts
    ]
    found = _core.plan(_to_core(chain), size("budget", budget), *_options(mode, slots), parts)
    schedule, peak, time, overhead, is_exact, unit, partial = found
    ran: Literal["exact", "fast"] = "exact" if is_exact else "fast"
    return Plan(chain, _wrapped(schedule), peak, time, overhead, ran, unit, tuple(partial))


def tradeoff(chain: Chain, *, mode: _Mode = "auto", slots: int = 500) -> list[tuple[int, float]]:
    """Works out how the time of a step falls as its budget grows.

    Args:
        chain: The stages.
        mode: As for `plan`.
        slots: As for `plan`.

    Returns:
        Pairs of a peak and a time, from the least budget to the one that needs no recomputation.

    Examples:
        >>> from shoestring.recompute import Chain, tradeoff
        >>> tradeoff(Chain([4, 4], [8, 8, 0], [3, 3, 3], [3, 9, 9], [3, 3], [3, 3, 3]))
        [(21, 28.0), (27, 24.0)]
    """
    return _core.tradeoff(_to_core(chain), *_options(mode, slots))


def simulate(chain: Chain, schedule: Schedule | str) -> Replay:
    """Works out the memory and time of a schedule, one operation after another.

    Args:
        chain: The stages.
        schedule: A Schedule, or its text.

    Returns:
        The peak and the time, in all and for each operation.

    Raises:
        Error: An operation needs a value that is not in memory. Or something other than the
            gradient of the first input is left at the end.

    Examples:
        >>> from shoestring.recompute import Chain, simulate
        >>> chain = Chain([4, 4], [8, 8, 0], [3, 3, 3], [3, 9, 9], [3, 3], [3, 3, 3])
        >>> simulate(chain, "Fe_0 Fe_1 L B_1 B_0").peak
        27
    """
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
