"""Translates the planner's schedule from stages of the chain to calls."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from shoestring.recompute import Plan
from shoestring.torch._memory.profiles import CallProfile


class ForwardPass(NamedTuple):
    """One forward operation of a schedule, on the call with this index."""

    kind: str  # "Fe", "CF" or "Fn"
    call: int


class CallSchedule(NamedTuple):
    """The forward passes that a step runs, and the sizes up to which they fit the budget."""

    profiles: Sequence[CallProfile]
    first: list[ForwardPass]  # the model's own forward pass, with one for each call
    later: list[ForwardPass]  # the recomputations, during the backward pass
    outside_bytes: int  # what the model saves outside its stages, and its result
    growth: float  # All sizes may be this many times those that were measured.
    partial: frozenset[int]  # the calls that keep their dear results

    @classmethod
    def from_plan(
        cls, plan: Plan, profiles: Sequence[CallProfile], outside_bytes: int, growth: float
    ) -> "CallSchedule":
        """Takes the plan's forward operations. Autograd itself runs the backward ones."""
        starts = [call for call, profile in enumerate(profiles) if not profile.joins]
        starts.append(len(profiles))
        passes = []
        for kind, _, number in (op.partition("_") for op in plan.schedule):
            if kind != "L" and int(number) in plan.partial:
                passes.append(ForwardPass("Fe" if kind == "B" else "CF", starts[int(number)]))
            elif kind not in ("L", "B"):
                first, *rest = range(starts[int(number)], starts[int(number) + 1])
                passes.append(ForwardPass(kind, first))
                passes += (ForwardPass("Fe" if kind == "Fe" else "Fn", call) for call in rest)
        partial, count = frozenset(starts[stage] for stage in plan.partial), len(profiles)
        return cls(profiles, passes[:count], passes[count:], outside_bytes, growth, partial)

    def select_later(self, calls: Container[int]) -> list[ForwardPass]:
        """Gives the recomputations for a step in which only these calls have run.

        If a skipped call would have kept its input, the next call keeps its own instead.
        """
        passes, keeps, previous = [], False, -1
        for kind, call in self.later:
            keeps = keeps and call == previous + 1
            if call in calls:
                passes.append(ForwardPass("CF" if keeps and kind == "Fn" else kind, call))
            keeps, previous = call not in calls and (keeps or kind != "Fn"), call
        return passes
