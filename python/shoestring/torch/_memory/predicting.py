"""Works out a plan for arguments of a new shape, from the shapes that have been measured.

What the stages save grows at least in proportion to their arguments, and at most as attention does.
A step counts those bytes as it runs, and has the model measured if they pass the prediction.
"""

import copy
import dataclasses
import math
from collections import Counter
from typing import NamedTuple

from torch import nn

from shoestring import BudgetTooSmall
from shoestring.recompute import Chain
from shoestring.torch._memory.arguments import Shapes, Values
from shoestring.torch._memory.plans import FittedPlan, plan_for, schedule_for, shape_of
from shoestring.torch._memory.profiles import CallProfile

_MARGIN = 1.04
_MOST_SLACK = 1.3  # of a bound over a proportion, beyond which measuring is worth its time


class _Measured(NamedTuple):
    shapes: Shapes
    fitted: FittedPlan


class Predictor:
    """Holds the plans that were measured for arguments which differ only in their shapes."""

    def __init__(self, model: nn.Module, budget: int | None) -> None:
        self._model, self._budget = model, budget
        self._measured: dict[Shapes, FittedPlan] = {}
        self._has_fixed_saves = False  # such as the weights that autocast has cast

    def add(self, shapes: Shapes, fitted: FittedPlan, *, was_mispredicted: bool) -> None:
        """Records a measured plan."""
        self._measured[shapes] = fitted
        self._has_fixed_saves |= was_mispredicted

    def predict(self, shapes: Shapes, values: Values) -> FittedPlan | None:
        """Gives a plan for these shapes, or None if they should be measured."""
        known = [_Measured(*pair) for pair in self._measured.items() if values in pair[1].coverage]
        known = [each for each in known if all(map(all, each.shapes))]
        known.sort(key=lambda each: _share(shapes, each.shapes), reverse=True)  # the smallest first
        if not known or not all(map(all, shapes)):
            return None
        larger = next((each for each in known if _growth(shapes, each.shapes) == 1), None)
        if larger is None:
            return self._extrapolate(
                shapes, min(known, key=lambda each: _bound(shapes, each.shapes))
            )
        fitted, share = larger.fitted, _share(shapes, larger.shapes)
        # A pass that has run a collective cannot start again, so it takes no chance.
        if fitted.plan.overhead and not fitted.effects.communicates:
            if self._has_fixed_saves:
                share = _interpolate(share, larger, known)
            if (scaled := self._scale(fitted, min(_MARGIN * share + 0.005, 1), 1)) is not None:
                return scaled
        return _as_predicted(fitted)

    def _extrapolate(self, shapes: Shapes, nearest: _Measured) -> FittedPlan | None:
        if nearest.fitted.effects.communicates:
            return None
        bound = _bound(shapes, nearest.shapes)
        scratch = max(bound, _growth(shapes, nearest.shapes) ** 2)
        fitted = self._scale(nearest.fitted, _MARGIN * bound, _MARGIN * scratch)
        is_close = scratch <= _MOST_SLACK * max(_share(shapes, nearest.shapes), 1)
        return fitted if fitted and (is_close or not fitted.plan.overhead) else None

    def _scale(self, fitted: FittedPlan, saved: float, scratch: float) -> FittedPlan | None:
        """Plans for `saved` times what the stages hold, and `scratch` times all other bytes."""
        chain, schedule = fitted.plan.chain, fitted.schedule
        try:
            chain = Chain(
                [saved * time for time in chain.ftime],
                [saved * time for time in chain.btime],
                [math.ceil(scratch * chain.x[0]), *(math.ceil(saved * n) for n in chain.x[1:])],
                [math.ceil(saved * nbytes) for nbytes in chain.xbar],
                [math.ceil(scratch * nbytes) for nbytes in chain.ftmp],
                [math.ceil(scratch * nbytes) for nbytes in chain.btmp],
            )
            profiles = [_scale_profile(profile, saved) for profile in schedule.profiles]
            plan = plan_for(self._model, chain, profiles, self._budget)
        except BudgetTooSmall:
            return None
        outside = math.ceil(scratch * schedule.outside_bytes)
        schedule = schedule_for(plan, profiles, outside, self._budget)
        return dataclasses.replace(_as_predicted(fitted), plan=plan, schedule=schedule)


def _as_predicted(fitted: FittedPlan) -> FittedPlan:
    coverage = copy.deepcopy(fitted.coverage)
    return dataclasses.replace(fitted, footprint=Counter(), coverage=coverage, is_predicted=True)


def _scale_profile(profile: CallProfile, factor: float) -> CallProfile:
    dear = profile.dear and profile.dear._replace(nbytes=math.ceil(factor * profile.dear.nbytes))
    # Other inputs, such as a mask or the positions, need not shrink with the batch.
    input_bytes = math.ceil(max(factor, 1) * profile.input_bytes)
    saved_bytes = math.ceil(factor * profile.saved_bytes)
    return dataclasses.replace(profile, input_bytes=input_bytes, saved_bytes=saved_bytes, dear=dear)


def _interpolate(share: float, larger: _Measured, known: list[_Measured]) -> float:
    """Gives the share of the larger shape's saves, by a line to the smallest measured one's."""
    smaller, profiles = known[0], larger.fitted.schedule.profiles
    start = _share(smaller.shapes, larger.shapes)
    if start >= 1 or shape_of(smaller.fitted.schedule.profiles) != shape_of(profiles):
        return 1
    pairs = zip(smaller.fitted.schedule.profiles, profiles, strict=True)
    least = max(own.saved_bytes / max(other.saved_bytes, 1) for own, other in pairs)
    return least + (1 - least) * (share - start) / (1 - start)


def _ratios(shapes: Shapes, others: Shapes) -> list[list[float]]:
    """Gives each axis's length over the other's, for the tensors whose shapes differ."""
    pairs = ((own, other) for own, other in zip(shapes, others, strict=True) if own != other)
    return [[a / b for a, b in zip(own, other, strict=True)] for own, other in pairs] or [[1]]


def _share(shapes: Shapes, others: Shapes) -> float:
    """Gives the largest ratio of the number of values, among the tensors that differ."""
    return max(map(math.prod, _ratios(shapes, others)))


def _growth(shapes: Shapes, others: Shapes) -> float:
    """Gives by how much the axes that have grown multiply a tensor, at most."""
    return max(math.prod(max(ratio, 1) for ratio in each) for each in _ratios(shapes, others))


def _bound(shapes: Shapes, others: Shapes) -> float:
    """Gives a bound on the ratio of all sizes. Each axis but the first may count twice."""
    return max(
        max(math.prod(each), 1) * math.prod(max(ratio, 1) for ratio in each[1:])
        for each in _ratios(shapes, others)
    )
