"""Keeps the plans for arguments of one shape, and measures when none fits a call."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import nn

from shoestring import BudgetTooSmall
from shoestring.recompute import Chain
from shoestring.torch._memory.arguments import CoveredValues, Values
from shoestring.torch._memory.head.deferring import LEAST_ROWS, Head
from shoestring.torch._memory.measuring.measurer import Measurer
from shoestring.torch._memory.plans import FittedPlan, plan_for, schedule_for, shape_of
from shoestring.torch._memory.profiles import CallProfile

_HEADROOM = 1.125  # Sizes that have grown once get this much room, so as not to be measured often.
_LARGE_LOGITS = 1 << 24  # bytes. Smaller ones run in chunks only if no other plan fits.
_LOGIT_COPIES = 3  # that a plain cross-entropy holds at least

Tracer = Callable[[Head | None], Measurer]  # It takes the head that is to run in chunks.


class PlanCache:
    """The plans for one kind of arguments. With a budget of None, the first plan fits all calls.

    Attributes:
        plans: Those with the most calls and bytes come first.
    """

    def __init__(
        self, budget: int | None, blocks: Sequence[nn.Module], others: Sequence[nn.Module]
    ) -> None:
        self._budget, self._blocks, self._others = budget, blocks, others
        self.plans: list[FittedPlan] = []

    def find_known(self, values: Values) -> FittedPlan | None:
        """Gives a plan that is known to fit these values without running the model, or None."""
        holding = (f for f in self.plans if self._budget is None or values in f.coverage)
        return next(holding, None)

    def find_or_measure(
        self, trace: Tracer, head: Head | None, values: Values, outgrown: list[FittedPlan]
    ) -> FittedPlan:
        """Gives a plan that covers a traced pass and is not `outgrown`, or makes one."""
        measurer = trace(self.plans[0].head if self.plans else head)
        if measurer.head is not None and not measurer.spared_bytes:  # The model needs its logits.
            measurer, head = trace(None), None
        for fitted in reversed(self.plans):
            has_calls = measurer.footprint.keys() <= fitted.footprint.keys()
            is_alike = has_calls and fitted.head == measurer.head and fitted not in outgrown
            if is_alike and measurer.footprint <= fitted.footprint:
                fitted.coverage.add(values, is_same=measurer.footprint == fitted.footprint)
                return fitted
        earlier = outgrown[-1] if outgrown else None
        if head is None:
            fitted = self._measure(measurer, values, earlier)
        else:
            fitted = self._measure_either_way(measurer, trace, head, values, earlier)
        self.plans = [other for other in self.plans if not other.is_predicted] + [fitted]
        self.plans.sort(key=lambda f: (len(f.footprint), f.footprint.total()), reverse=True)
        return fitted

    def _measure_either_way(
        self,
        traced: Measurer,
        trace: Tracer,
        head: Head,
        values: Values,
        earlier: FittedPlan | None,
    ) -> FittedPlan:
        """Keeps whole logits, which change no bit, unless they are large and cost recomputation."""
        budget, is_large = self._budget or 0, traced.spared_bytes >= _LARGE_LOGITS
        errors: list[BudgetTooSmall] = []

        def attempt(own: Head | None) -> FittedPlan | None:
            try:
                measurer = traced if traced.head == own else trace(own)
                if own is None or measurer.spared_bytes:
                    return self._measure(measurer, values, earlier)
            except BudgetTooSmall as error:
                errors.append(error)
            return None

        if not is_large:
            fitted = attempt(None) or attempt(head)
        elif (fitted := attempt(head)) and not fitted.plan.overhead:
            has_room = fitted.plan.peak + _LOGIT_COPIES * traced.spared_bytes <= budget
            if has_room and (plain := attempt(None)) and not plain.plan.overhead:
                fitted = plain
        if fitted is None and head.chunk_rows > LEAST_ROWS:
            fitted = attempt(head._replace(chunk_rows=LEAST_ROWS))
        if fitted is None:
            raise min(errors, key=lambda error: error.minimum)
        return fitted

    def _measure(
        self, measurer: Measurer, values: Values, earlier: FittedPlan | None
    ) -> FittedPlan:
        model, budget = measurer.model, self._budget
        profiled = measurer.profile_calls(measurer.stages, finds_dear=budget is not None)
        stages = self._stages_among(profiled.profiles)
        if stages != {profile.module for profile in profiled.profiles}:
            profiled = measurer.profile_calls(list(stages), finds_dear=budget is not None)
        profiles, outside = profiled.profiles, profiled.outside_bytes
        chain, footprint = measurer.measure(profiled), measurer.footprint
        plan = plan_for(model, chain, profiles, budget)
        if earlier is not None and earlier.is_predicted:
            earlier = None
        is_alike = earlier is not None and earlier.head == measurer.head
        if earlier and is_alike and shape_of(earlier.schedule.profiles) == shape_of(profiles):
            # One plan for both sizes, if there is one, or each would keep outgrowing the other's.
            with suppress(BudgetTooSmall):
                merged = list(map(_merge_profiles, profiles, earlier.schedule.profiles))
                plan = plan_for(model, _merge_chains(chain, earlier.plan.chain), merged, budget)
                profiles, outside = merged, max(outside, earlier.schedule.outside_bytes)
                footprint = footprint.copy()
                for key, nbytes in earlier.footprint.items():
                    footprint[key] = max(footprint[key], nbytes)
                self.plans = [fitted for fitted in self.plans if fitted is not earlier]
        if earlier is not None and budget is not None:
            with suppress(BudgetTooSmall):
                plan = plan_for(model, plan.chain, profiles, int(budget / _HEADROOM))
        coverage = CoveredValues(values) if earlier is None else earlier.coverage
        coverage.add(values, is_same=False)
        schedule = schedule_for(plan, profiles, outside, budget)
        return FittedPlan(
            plan, schedule, footprint, coverage, measurer.effects, measurer.constants, measurer.head
        )

    def _stages_among(self, profiles: list[CallProfile]) -> set[nn.Module]:
        """Chooses the stages: the blocks, what runs between them, and what feeds the first."""
        blocks = set(self._blocks)
        calls = [call for call, profile in enumerate(profiles) if profile.module in blocks]
        start, end = (calls[0], calls[-1] + 1) if calls else (0, 0)
        while start > 0 and profiles[start].is_linked:
            start -= 1
        return {profile.module for profile in profiles[start:end]}


def _merge_profiles(new: CallProfile, old: CallProfile) -> CallProfile:
    """Sizes that depend on the data may differ in any dear result, so none is kept."""
    return dataclasses.replace(
        new,
        input_bytes=max(new.input_bytes, old.input_bytes),
        saved_bytes=max(new.saved_bytes, old.saved_bytes),
        dear=None,
    )


def _merge_chains(first: Chain, second: Chain) -> Chain:
    names = (field.name for field in dataclasses.fields(Chain))
    return Chain(*(list(map(max, getattr(first, name), getattr(second, name))) for name in names))
