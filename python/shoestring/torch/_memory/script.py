"""A schedule in terms of calls, of which a stage may have several."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from shoestring.recompute import Schedule
from shoestring.torch._memory.visit import Visit


class Pass(NamedTuple):
    """A forward operation on one call."""

    kind: str  # "Fe", "CF" or "Fn"
    call: int


class Script(NamedTuple):
    """What a step does, and the sizes up to which that is within the budget."""

    visits: Sequence[Visit]
    first: list[Pass]  # one for each call
    later: list[Pass]
    outside_bytes: int  # what the model saves outside its stages, and its result
    growth: float  # All sizes may be this many times those that were measured.

    @classmethod
    def of(
        cls, schedule: Schedule, visits: Sequence[Visit], outside_bytes: int, growth: float
    ) -> "Script":
        """Leaves the backward operations to autograd."""
        starts = [call for call, visit in enumerate(visits) if not visit.joins] + [len(visits)]
        passes = []
        for kind, _, number in (op.partition("_") for op in schedule):
            if kind not in ("L", "B"):
                first, *rest = range(starts[int(number)], starts[int(number) + 1])
                passes.append(Pass(kind, first))
                passes += (Pass("Fe" if kind == "Fe" else "Fn", call) for call in rest)
        return cls(visits, passes[: len(visits)], passes[len(visits) :], outside_bytes, growth)

    def later_among(self, calls: Container[int]) -> list[Pass]:
        """Leaves out skipped calls. The next call keeps an input that one of those would have."""
        passes, keeps, previous = [], False, -1
        for kind, call in self.later:
            keeps = keeps and call == previous + 1
            if call in calls:
                passes.append(Pass("CF" if keeps and kind == "Fn" else kind, call))
            keeps, previous = call not in calls and (keeps or kind != "Fn"), call
        return passes
