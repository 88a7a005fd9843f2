"""The plans that a model has for arguments of one kind, and making another."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from shoestring import BudgetTooSmall, recompute
from shoestring.recompute import Chain
from shoestring.torch._memory.arguments import Coverage, Values
from shoestring.torch._memory.constants import Constants
from shoestring.torch._memory.measuring import Trial
from shoestring.torch._memory.script import Script
from shoestring.torch._memory.stages import name_of
from shoestring.torch._memory.visit import Effects, Visit
from shoestring.torch._memory.watch import Footprint

_HEADROOM = 1.125  # for sizes that have been seen to grow, so that they are seldom measured


@dataclasses.dataclass(eq=False)
class Fitting:
    """A plan, with all that it takes to follow it and to tell when it holds."""

    plan: recompute.Plan
    script: Script
    footprint: Footprint
    coverage: Coverage
    effects: Effects
    constants: Constants


class Plans:
    """With a budget of None, the first plan holds for all."""

    def __init__(
        self, budget: int | None, blocks: Sequence[nn.Module], others: Sequence[nn.Module]
    ) -> None:
        self._budget, self._blocks, self._others = budget, blocks, others
        self._fittings: list[Fitting] = []  # those with the most calls and bytes first

    def known(self, values: Values) -> Fitting | None:
        """Gives one that holds for these values, as far as is known without running the model."""
        holding = (f for f in self._fittings if self._budget is None or values in f.coverage)
        return next(holding, None)

    def found(self, trial: Trial, values: Values, outgrown: list[Fitting]) -> Fitting:
        """Gives one that holds for the trial, and is not among those that it has outgrown."""
        for fitting in reversed(self._fittings):
            has_calls = trial.footprint.keys() <= fitting.footprint.keys()
            if fitting not in outgrown and has_calls and trial.footprint <= fitting.footprint:
                fitting.coverage.add(values, is_same=trial.footprint == fitting.footprint)
                return fitting
        fitting = self._measured(trial, values, outgrown[-1] if outgrown else None)
        self._fittings.append(fitting)
        self._fittings.sort(key=lambda f: (len(f.footprint), f.footprint.total()), reverse=True)
        return fitting

    def _measured(self, trial: Trial, values: Values, earlier: Fitting | None) -> Fitting:
        surveyed = trial.survey([*self._blocks, *self._others])
        if (stages := self._stages_among(surveyed.visits)) != {v.module for v in surveyed.visits}:
            surveyed = trial.survey(list(stages))
        visits, outside = surveyed.visits, surveyed.outside_bytes
        chain, footprint = trial.measure(surveyed), trial.footprint
        plan = self._plan(trial.model, chain, visits)
        if earlier is not None and _shape_of(earlier.script.visits) == _shape_of(visits):
            # One plan for both sizes, if there is one, or each would keep outgrowing the other's.
            with suppress(BudgetTooSmall):
                plan = self._plan(trial.model, _larger(chain, earlier.plan.chain), visits)
                for visit, old in zip(visits, earlier.script.visits, strict=True):
                    visit.input_bytes = max(visit.input_bytes, old.input_bytes)
                    visit.saved_bytes = max(visit.saved_bytes, old.saved_bytes)
                outside = max(outside, earlier.script.outside_bytes)
                footprint = footprint.copy()
                for key, nbytes in earlier.footprint.items():
                    footprint[key] = max(footprint[key], nbytes)
                self._fittings.remove(earlier)
        if earlier is not None and self._budget is not None:
            with suppress(BudgetTooSmall):
                plan = recompute.plan(plan.chain, int(self._budget / _HEADROOM))
        coverage = Coverage(values) if earlier is None else earlier.coverage
        coverage.add(values, is_same=False)
        growth = math.inf if self._budget is None else self._budget / max(plan.peak, 1)
        script = Script.of(plan.schedule, visits, outside, growth)
        return Fitting(plan, script, footprint, coverage, trial.effects, trial.constants)

    def _plan(self, model: nn.Module, chain: Chain, visits: list[Visit]) -> recompute.Plan:
        try:
            return recompute.plan(chain, 2**63 if self._budget is None else self._budget)
        except BudgetTooSmall as error:
            if not (kept := [visit.module for visit in visits if not visit.is_repeatable]):
                raise
            others = f", like {len(kept) - 1} more" if len(kept) > 1 else ""
            raise BudgetTooSmall(
                f"{error}. That includes all that {name_of(model, kept[0])} saves{others}: it is "
                "never recomputed, as it runs a collective or would not give the same values",
                error.minimum,
            ) from None

    def _stages_among(self, visits: list[Visit]) -> set[nn.Module]:
        """Gives the blocks, what runs between them, and what leads straight into the first."""
        blocks = set(self._blocks)
        calls = [call for call, visit in enumerate(visits) if visit.module in blocks]
        start, end = (calls[0], calls[-1] + 1) if calls else (0, 0)
        while start > 0 and visits[start].is_linked:
            start -= 1
        return {visit.module for visit in visits[start:end]}


def _shape_of(visits: Sequence[Visit]) -> list[tuple[nn.Module, bool]]:
    return [(visit.module, visit.joins) for visit in visits]


def _larger(first: Chain, second: Chain) -> Chain:
    names = (field.name for field in dataclasses.fields(Chain))
    return Chain(*(list(map(max, getattr(first, name), getattr(second, name))) for name in names))
