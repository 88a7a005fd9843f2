"""Turning a model and a sample into a chain, and leaving both as they were."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Error
from shoestring.recompute import Chain
from shoestring.torch._memory.meter import Label, Mark, Reading, metered
from shoestring.torch._memory.rehearsal import Rehearsal
from shoestring.torch._memory.setting import leaving_no_trace
from shoestring.torch._memory.stages import Handler, intercepting
from shoestring.torch._memory.survey import Survey, Visit
from shoestring.torch._memory.tensors import (
    SMALL,
    detached,
    places_in,
    self_changing_weights,
    state_in,
    swapped,
)

_TIMED_PASSES = 2

Readings = dict[Label, Reading]


@dataclass(frozen=True)
class Trial:
    """A model with a sample, to be run without consequence."""

    model: nn.Module
    forward: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    device: torch.device

    def survey(self, stages: Sequence[nn.Module]) -> tuple[list[Visit], Readings]:
        """Gives the calls of these stages, with marks before and after each."""
        survey, readings = self._run(stages, Survey, partial(metered, self.device))
        if not survey.visits:
            raise Error("the model has run none of its stages on the sample")
        return survey.visits, readings

    def measure(self, visits: list[Visit], surveyed: Readings) -> Chain:
        """Rehearses once for the memory, and then for the time."""
        stages, make = [visit.module for visit in visits], partial(Rehearsal, visits)
        rehearsal, readings = self._run(stages, make, partial(metered, self.device))
        clocks = [self._run(stages, make, self._timed)[1] for _ in range(_TIMED_PASSES)]
        spans = {mark: min(clock[mark] for clock in clocks) for mark in clocks[0]}
        count = len(rehearsal.outputs)
        ftime = [spans["kept", stage] for stage in range(count)]
        btime = [spans["done", stage] for stage in range(count)]
        around = sum(s for (word, _), s in spans.items() if word in ("start", "stub", "end"))
        sizes = _sizes(rehearsal, readings, _dropping_peaks(visits, surveyed))
        sizes[0][0] += self._unseen_bytes(visits)
        return Chain(ftime, [*btime, around], *sizes)

    def _run(self, stages: Sequence[nn.Module], make: Callable[[Mark], Any], observe: Any) -> Any:
        """Gives the handler that `make` has made, and what `observe` has seen."""
        handlers: list[Handler] = []

        def work(mark: Mark) -> None:
            handlers.append(handler := make(mark))
            try:
                with intercepting(stages, handler):
                    result = self.forward(*args, **kwargs)
                if isinstance(handler, Rehearsal):
                    handler.finish(result)
            finally:
                torch.clear_autocast_cache()

        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = pytree.tree_map_only(torch.Tensor, _spare_copy, self.arguments)
            with leaving_no_trace(self.device, self.model), swapped(self._stand_ins()):
                seen = observe(work)
        return handlers[0], seen

    def _stand_ins(self) -> list[Any]:
        """Large parameters share their memory, but not their gradients or hooks. Ties are kept."""
        weights = places_in(self.model, "_parameters")
        small = [(owner, name) for owner, name in weights if owner[name].numel() <= SMALL]
        copied = (owner[name] for owner, name in small + self_changing_weights(self.model))
        made = {weight: _forgetful(weight.clone()) for weight in copied}
        places = []
        for kind, make in ((weights, _forgetful), (state_in(self.model), torch.clone)):
            for owner, name in kind:
                if owner[name] not in made:
                    made[owner[name]] = make(owner[name])
                places.append(((owner, name), made[owner[name]]))
        return places

    def _timed(self, work: Callable[[Mark], None]) -> dict[Label, float]:
        """Gives the seconds that lead up to each mark."""
        marks: list[tuple[Label, float]] = []

        def mark(name: Label) -> None:
            if self.device.type != "cpu":
                torch.get_device_module(self.device).synchronize(self.device)
            marks.append((name, time.perf_counter()))

        mark(("begin", 0))
        work(mark)
        return {name: end - start for (_, start), (name, end) in pairwise(marks)}

    def _unseen_bytes(self, visits: list[Visit]) -> int:
        """Gives what a true step may hold throughout, and a rehearsal does not."""
        settings = [visit.setting(self.device).nbytes for visit in visits]
        # A shared weight's first gradient waits for its last, and then both are added.
        users = Counter(p for visit in visits for p in visit.module.parameters())
        inside = {id(inner) for visit in visits for inner in visit.module.modules()}
        outside = (m for m in self.model.modules() if id(m) not in inside)
        users.update(p for module in outside for p in module.parameters(False) if p in users)
        shared = [p.nbytes for p, count in users.items() if count > 1 and p.requires_grad]
        # What is overwritten is copied when it is held, and for each recomputation.
        sizes = [sum(visit.overwritten.values()) for visit in visits]
        copies = max(sizes) + sum(s for s, v in zip(sizes, visits, strict=True) if not v.is_linked)
        return sum(settings) + 2 * max(settings) + sum(shared) + max(shared, default=0) + copies


def _sizes(rehearsal: Rehearsal, readings: Readings, dropping: list[int]) -> list[list[int]]:
    """Gives x, xbar, ftmp and btmp. What stays through the backward pass stands as x[0]."""
    x = [0, *rehearsal.outputs]
    waiting = (readings["stub", s].level - nbytes for s, nbytes in rehearsal.gradients.items())
    fixed = max([0, *waiting])
    # The peak from each stub to the next mark, and under None that of the loss.
    ends = [mark for mark in readings if mark[0] in ("stub", "end")]
    after = {
        s: readings[end].peak for s, end in zip([None, *rehearsal.gradients], ends, strict=True)
    }

    xbar, ftmp, btmp = [0], [], []
    for stage, (taken, given) in enumerate(pairwise(x)):
        start, kept, done = (readings[word, stage] for word in ("start", "kept", "done"))
        xbar.append(max(kept.level - start.level, given))
        held = max(start.level - fixed - taken, 0)  # by the stage's callers
        forward = max(kept.peak - start.level - xbar[-1], dropping[stage] - given, 0)
        ftmp.append(max(held + forward, start.peak - fixed - taken - given))
        backward = done.peak - rehearsal.copies[stage] - start.level - xbar[-1] - given
        btmp.append(max(backward, after.get(stage, 0) - fixed - xbar[-1] - given, 0))
    btmp.append(max(after[None] - fixed - x[-1], 0))
    return [[fixed, *x[1:]], xbar, ftmp, btmp]


def _dropping_peaks(visits: list[Visit], readings: Readings) -> list[int]:
    """Gives each stage's peak above its start, when it keeps nothing."""
    peaks = []
    for call, visit in enumerate(visits):
        if not visit.joins:
            start = readings["start", call].level
            peaks.append(0)
        peaks[-1] = max(peaks[-1], readings["end", call].peak - start)
    return peaks


def _forgetful(parameter: torch.Tensor) -> torch.Tensor:
    alias = nn.Parameter(parameter.detach(), parameter.requires_grad)
    if alias.requires_grad:
        alias.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    return alias


def _spare_copy(tensor: torch.Tensor) -> torch.Tensor:
    return detached(tensor.detach().clone(), tensor.requires_grad)
