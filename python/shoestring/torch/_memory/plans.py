"""A plan for one kind of call, and how it follows from what was measured."""

import dataclasses
import math
from collections.abc import Sequence

from torch import nn

from shoestring import BudgetTooSmall, recompute
from shoestring.recompute import Chain
from shoestring.torch._memory.arguments import CoveredValues
from shoestring.torch._memory.head.deferring import Head
from shoestring.torch._memory.measuring.operations import Footprint
from shoestring.torch._memory.profiles import CallProfile, SideEffects
from shoestring.torch._memory.recomputing.schedule import CallSchedule
from shoestring.torch._memory.stages import describe_stage
from shoestring.torch._memory.state.constants import Constants


@dataclasses.dataclass(eq=False)
class FittedPlan:
    """A plan, with what a step needs to follow it and to tell which calls it fits.

    Attributes:
        head: The output head, if it is to run in chunks.
        is_predicted: Whether its sizes were worked out from those of other shapes.
    """

    plan: recompute.Plan
    schedule: CallSchedule
    footprint: Footprint
    coverage: CoveredValues
    effects: SideEffects
    constants: Constants
    head: Head | None
    is_predicted: bool = False


def plan_for(
    model: nn.Module, chain: Chain, profiles: Sequence[CallProfile], budget: int | None
) -> recompute.Plan:
    """Gives the fastest plan, which may recompute stages in part. Raises `BudgetTooSmall`."""
    stages: list[list[CallProfile]] = []
    for profile in profiles:
        stages += [] if profile.joins else [[]]
        stages[-1].append(profile)
    parts = [
        None if joined or not first.dear else (first.dear.nbytes, first.dear.rest_share * ftime)
        for (first, *joined), ftime in zip(stages, chain.ftime, strict=True)
    ]
    try:
        return recompute.plan(chain, 2**63 if budget is None else budget, dear_parts=parts)
    except BudgetTooSmall as error:
        if not (kept := [profile.module for profile in profiles if not profile.is_repeatable]):
            raise
        others = f", like {len(kept) - 1} more" if len(kept) > 1 else ""
        raise BudgetTooSmall(
            f"{error}. That includes all that {describe_stage(model, kept[0])} saves{others}: "
            "it is never recomputed, as it runs a collective or would not give the same values",
            error.minimum,
        ) from None


def schedule_for(
    plan: recompute.Plan, profiles: Sequence[CallProfile], outside_bytes: int, budget: int | None
) -> CallSchedule:
    """Gives the calls' schedule, which lets sizes grow for as long as the plan fits the budget."""
    growth = math.inf if budget is None else budget / max(plan.peak, 1)
    return CallSchedule.from_plan(plan, profiles, outside_bytes, growth)


def shape_of(profiles: Sequence[CallProfile]) -> list[tuple[nn.Module, bool]]:
    """Gives what two passes must have in common for their chains to be compared."""
    return [(profile.module, profile.joins) for profile in profiles]
