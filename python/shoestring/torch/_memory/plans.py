"""Keeps a model's plans, and makes a new one when none fits a call."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from shoestring import BudgetTooSmall, recompute
from shoestring.recompute import Chain
from shoestring.torch._memory.arguments import CoveredValues, Values
from shoestring.torch._memory.measuring.measurer import Measurer
from shoestring.torch._memory.measuring.operations import Footprint
from shoestring.torch._memory.profiles import CallProfile, SideEffects
from shoestring.torch._memory.recomputing.schedule import CallSchedule
from shoestring.torch._memory.stages import describe_stage
from shoestring.torch._memory.state.constants import Constants

_HEADROOM = 1.125  # Sizes that have grown once get this much room, so as not to be measured often.


@dataclasses.dataclass(eq=False)
class FittedPlan:
    """A plan, with what a step needs to follow it and to tell which calls it fits."""

    plan: recompute.Plan
    schedule: CallSchedule
    footprint: Footprint
    coverage: CoveredValues
    effects: SideEffects
    constants: Constants


class PlanCache:
    """The plans for one kind of arguments. With a budget of None, the first plan fits all calls."""

    def __init__(
        self, budget: int | None, blocks: Sequence[nn.Module], others: Sequence[nn.Module]
    ) -> None:
        self._budget, self._blocks, self._others = budget, blocks, others
        self._plans: list[FittedPlan] = []  # those with the most calls and bytes first

    def find_known(self, values: Values) -> FittedPlan | None:
        """Gives a plan that is known to fit these values without running the model, or None."""
        holding = (f for f in self._plans if self._budget is None or values in f.coverage)
        return next(holding, None)

    def find_or_measure(
        self, measurer: Measurer, values: Values, outgrown: list[FittedPlan]
    ) -> FittedPlan:
        """Gives a plan that covers the measurer's footprint and is not `outgrown`, or makes one."""
        for fitted in reversed(self._plans):
            has_calls = measurer.footprint.keys() <= fitted.footprint.keys()
            if fitted not in outgrown and has_calls and measurer.footprint <= fitted.footprint:
                fitted.coverage.add(values, is_same=measurer.footprint == fitted.footprint)
                return fitted
        fitted = self._measure(measurer, values, outgrown[-1] if outgrown else None)
        self._plans.append(fitted)
        self._plans.sort(key=lambda f: (len(f.footprint), f.footprint.total()), reverse=True)
        return fitted

    def _measure(
        self, measurer: Measurer, values: Values, earlier: FittedPlan | None
    ) -> FittedPlan:
        profiled = measurer.profile_calls([*self._blocks, *self._others])
        if (stages := self._stages_among(profiled.profiles)) != {
            v.module for v in profiled.profiles
        }:
            profiled = measurer.profile_calls(list(stages))
        profiles, outside = profiled.profiles, profiled.outside_bytes
        chain, footprint = measurer.measure(profiled), measurer.footprint
        plan = self._plan(measurer.model, chain, profiles)
        if earlier is not None and _shape_of(earlier.schedule.profiles) == _shape_of(profiles):
            # One plan for both sizes, if there is one, or each would keep outgrowing the other's.
            with suppress(BudgetTooSmall):
                plan = self._plan(
                    measurer.model, _merge_chains(chain, earlier.plan.chain), profiles
                )
                for profile, old in zip(profiles, earlier.schedule.profiles, strict=True):
                    profile.input_bytes = max(profile.input_bytes, old.input_bytes)
                    profile.saved_bytes = max(profile.saved_bytes, old.saved_bytes)
                outside = max(outside, earlier.schedule.outside_bytes)
                footprint = footprint.copy()
                for key, nbytes in earlier.footprint.items():
                    footprint[key] = max(footprint[key], nbytes)
                self._plans.remove(earlier)
        if earlier is not None and self._budget is not None:
            with suppress(BudgetTooSmall):
                plan = recompute.plan(plan.chain, int(self._budget / _HEADROOM))
        coverage = CoveredValues(values) if earlier is None else earlier.coverage
        coverage.add(values, is_same=False)
        growth = math.inf if self._budget is None else self._budget / max(plan.peak, 1)
        schedule = CallSchedule.from_schedule(plan.schedule, profiles, outside, growth)
        return FittedPlan(plan, schedule, footprint, coverage, measurer.effects, measurer.constants)

    def _plan(self, model: nn.Module, chain: Chain, profiles: list[CallProfile]) -> recompute.Plan:
        try:
            return recompute.plan(chain, 2**63 if self._budget is None else self._budget)
        except BudgetTooSmall as error:
            if not (kept := [profile.module for profile in profiles if not profile.is_repeatable]):
                raise
            others = f", like {len(kept) - 1} more" if len(kept) > 1 else ""
            raise BudgetTooSmall(
                f"{error}. That includes all that {describe_stage(model, kept[0])} saves{others}: "
                "it is never recomputed, as it runs a collective or would not give the same values",
                error.minimum,
            ) from None

    def _stages_among(self, profiles: list[CallProfile]) -> set[nn.Module]:
        """Chooses the stages: the blocks, what runs between them, and what feeds the first."""
        blocks = set(self._blocks)
        calls = [call for call, profile in enumerate(profiles) if profile.module in blocks]
        start, end = (calls[0], calls[-1] + 1) if calls else (0, 0)
        while start > 0 and profiles[start].is_linked:
            start -= 1
        return {profile.module for profile in profiles[start:end]}


def _shape_of(profiles: Sequence[CallProfile]) -> list[tuple[nn.Module, bool]]:
    return [(profile.module, profile.joins) for profile in profiles]


def _merge_chains(first: Chain, second: Chain) -> Chain:
    names = (field.name for field in dataclasses.fields(Chain))
    return Chain(*(list(map(max, getattr(first, name), getattr(second, name))) for name in names))
