"""Turning a model and a sample into a chain, and leaving both as they were."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from shoestring import Error
from shoestring.recompute import Chain
from shoestring.torch._memory.constants import Constants
from shoestring.torch._memory.meter import Label, Mark, Reading, metered
from shoestring.torch._memory.raw_access import Listener, listening, may_access
from shoestring.torch._memory.reach import Reach, Snapshot, ambient
from shoestring.torch._memory.rehearsal import Rehearsal
from shoestring.torch._memory.saving import Saved, saving
from shoestring.torch._memory.setting import Keeping
from shoestring.torch._memory.signals import ALL_BUT_ALARM, intercept_signals
from shoestring.torch._memory.stages import intercepting
from shoestring.torch._memory.survey import Survey
from shoestring.torch._memory.tensors import (
    SMALL,
    detached,
    like,
    memory_of,
    nbytes_of,
    state_in,
    tensors_within,
)
from shoestring.torch._memory.visit import Effects, TensorSet, Visit
from shoestring.torch._memory.watch import Watch
from shoestring.torch._memory.writers import SharedScans

_TIMED_PASSES = 2
_MAX_ARRAY = 1 << 24  # values. A larger NumPy array is taken for data, and is not copied.
_COMPARING = 7  # A digest is compared in at most this many times its own bytes.

Readings = dict[Label, Reading]


class Surveyed(NamedTuple):
    """What a survey has found. It has marks before and after each call."""

    visits: list[Visit]
    outside_bytes: int  # what the model saves outside its stages, and its result
    readings: Readings


class Trial:
    """A model with a sample, to be run without consequence. It is run once as it is made.

    Args:
        stages: All that may become stages.
        constants: Those that are known, which the first run brings up to date.
        earlier: The effects of an earlier call, which are taken to be this one's too.

    Attributes:
        footprint: That of the first run.
        effects: Those of that run.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        device: torch.device,
        stages: Sequence[nn.Module],
        constants: Constants,
        earlier: Effects | None = None,
    ) -> None:
        self.model, self.device, self.constants = model, device, constants
        self._forward, self._arguments = forward, arguments
        self._watch = watch = Watch()
        self._may_access = may_access(model)
        self._listen: Listener = watch.listen
        with self._sandbox() as (run, pairs):
            before = Snapshot(Reach(constants, model, forward), device, (), _MAX_ARRAY)
            with intercepting(stages, watch.handle), watch:
                run()
            before.update(constants)
            written = [old for old, new in pairs if watch.has_written(new) or _differ(old, new)]
            accessed = [old for old, new in pairs if id(new) in watch.accessed]
        self._listen = lambda *_: None
        if earlier is not None:
            written += earlier.written.now().values()
            accessed += earlier.accessed.now().values() if earlier.accessed else ()
        sample = set(map(id, tensors_within(arguments)))
        self.footprint = watch.footprint.copy()
        self.effects = Effects(
            TensorSet(model, [tensor for tensor in written if id(tensor) not in sample]),
            TensorSet(model, accessed) if self._may_access else None,
            any(id(tensor) in sample for tensor in written),
            watch.communicates,
        )

    def survey(self, stages: Sequence[nn.Module]) -> Surveyed:
        """Finds the calls of these stages."""
        originals, surveys = self.effects.at_risk(self.model), []

        def work(mark: Mark) -> None:
            surveys.append(survey := Survey(keeping, self._watch, mark))
            with intercepting(stages, survey), saving(survey.pack):
                result = run()
            survey.outside_bytes += nbytes_of(tensors_within(result))

        with self._sandbox() as (run, pairs):
            copied = {id(new) for old, new in pairs if id(old) in originals}
            roots = [self.model, self._forward, *ambient()]
            keeping = Keeping(self.device, copied, self.constants, SharedScans(roots))
            readings = metered(self.device, work)
        if not (visits := surveys[0].visits):
            raise Error("the model has run none of its stages on the sample")
        is_exact = all(visit.is_exact for visit in visits)  # Noise goes on to later stages.
        for visit in visits:
            visit.is_exact = is_exact
        return Surveyed(visits, surveys[0].outside_bytes, readings)

    def measure(self, surveyed: Surveyed) -> Chain:
        """Rehearses once for the memory, and then for the time."""
        visits = surveyed.visits
        if self._may_access or any(module._backward_hooks for module in self.model.modules()):
            self._rehearse(visits, self._watched)  # The backward pass may write to weights too.
        rehearsal, readings = self._rehearse(visits, partial(metered, self.device))
        clocks = [self._rehearse(visits, self._timed)[1] for _ in range(_TIMED_PASSES)]
        spans = {mark: min(clock[mark] for clock in clocks) for mark in clocks[0]}
        count = len(rehearsal.outputs)
        ftime = [spans["kept", stage] for stage in range(count)]
        btime = [spans["done", stage] for stage in range(count)]
        around = sum(s for (word, _), s in spans.items() if word in ("start", "stub", "end"))
        x, xbar, *scratch = _sizes(rehearsal, readings, _dropping_peaks(visits, surveyed.readings))
        x[0] += self._unseen_bytes(visits) + _keep_unrepeatable(visits, x, xbar)
        return Chain(ftime, [*btime, around], x, xbar, *scratch)

    def _rehearse(self, visits: list[Visit], observe: Any) -> tuple[Rehearsal, Any]:
        """Gives also what `observe` has seen."""
        rehearsals = []

        def work(mark: Mark) -> None:
            rehearsals.append(rehearsal := Rehearsal(visits, self.constants, mark))
            try:
                with intercepting([visit.module for visit in visits], rehearsal):
                    result = run()
                rehearsal.finish(result)
            finally:
                torch.clear_autocast_cache()

        with self._sandbox() as (run, _):
            seen = observe(work)
        return rehearsals[0], seen

    @contextmanager
    def _sandbox(self) -> Iterator[tuple[Callable[[], Any], list[tuple[Any, Any]]]]:
        """Gives a way to run the model on stand-ins, and each tensor with its stand-in."""
        arguments: list[Any] = [self._arguments[0], dict(self._arguments[1])]
        pairs = []
        cloned = {id(own[name]) for own, name in state_in(self.model)}
        sample = set(map(id, tensors_within(arguments)))

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in sample and not isinstance(tensor, nn.Parameter):
                made = detached(tensor.detach().clone(), tensor.requires_grad)
            else:
                made = _stand_in(tensor, id(tensor) in cloned or tensor.numel() <= SMALL)
            pairs.append((tensor, made))
            return made

        def run() -> Any:
            # The mode is on as in a step, since some of torch's modules then take another path.
            with listening(self._listen, self._may_access):
                return self._forward(*arguments[0], **arguments[1])

        # These hooks hide the caller's, which must not see a pass that is not the caller's own.
        with (
            intercept_signals(delayed=ALL_BUT_ALARM) as handlers,
            torch.inference_mode(False),
            torch.enable_grad(),
            saving(Saved),
        ):
            reach = Reach(self.constants, arguments, self.model, self._forward)
            snapshot = Snapshot(reach, self.device, (), _MAX_ARRAY)
            try:
                reach.replace(stand_in)
                yield run, pairs
            finally:
                self._watch.undo_writes()
                torch.clear_autocast_cache()
                snapshot.restore(handlers)

    def _watched(self, work: Callable[[Mark], None]) -> None:
        with self._watch:
            work(lambda _: None)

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
        settings = [visit.setting_bytes for visit in visits]
        comparing = _COMPARING * max(visit.digest_bytes for visit in visits)
        # These are saved during the forward pass, in case it must start again.
        snapshot = nbytes_of(self.effects.at_risk(self.model).values()) + max(
            visit.setting_bytes - visit.digest_bytes for visit in visits
        )
        snapshot += nbytes_of(tensors_within(self._arguments)) if self.effects.writes_sample else 0
        # A shared weight's first gradient waits for its last, and then both are added.
        users = Counter(p for visit in visits for p in visit.module.parameters())
        inside = {id(inner) for visit in visits for inner in visit.module.modules()}
        outside = (m for m in self.model.modules() if id(m) not in inside)
        users.update(p for module in outside for p in module.parameters(False) if p in users)
        shared = [p.nbytes for p, count in users.items() if count > 1 and p.requires_grad]
        # What is overwritten is copied when it is held, and for each recomputation.
        sizes = [sum(visit.overwritten.values()) for visit in visits]
        copies = max(sizes) + sum(s for s, v in zip(sizes, visits, strict=True) if not v.is_linked)
        records = sum(settings) + 2 * max(settings) + comparing + snapshot
        return records + sum(shared) + max(shared, default=0) + copies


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


def _keep_unrepeatable(visits: list[Visit], x: list[int], xbar: list[int]) -> int:
    """Takes from `xbar` what a stage saves that is never recomputed, and gives what then stays."""
    stage, stages, nbytes = 0, set(), 0
    for visit, following in zip(visits, [*visits[1:], None], strict=True):
        stage += not visit.joins
        if not visit.is_repeatable:
            stages.add(stage)
            # The next call cannot have its input made again, and so holds it.
            nbytes += visit.input_bytes + (following.input_bytes if following else 0)
    for stage in stages:
        nbytes += xbar[stage]
        xbar[stage] = x[stage]
    return nbytes


def _stand_in(tensor: torch.Tensor, is_cloned: bool) -> torch.Tensor:
    """Gives its values with no history, hooks or gradient, and with a version of their own."""
    values = tensor.detach().clone() if is_cloned or tensor.is_inference() else tensor.data
    if not tensor.is_leaf:
        return detached(values, True)
    made = like(tensor, values, tensor.requires_grad)
    if made.requires_grad:
        made.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    return made


def _differ(original: torch.Tensor, stand_in: torch.Tensor) -> bool:
    """Finds in a copy what no operation shows, such as a write through NumPy."""
    if original.layout != torch.strided or original.is_meta or original.is_nested:
        return False
    if memory_of(original) == memory_of(stand_in):
        return False
    if (original.shape, original.dtype) != (stand_in.shape, stand_in.dtype):
        return True
    return original.device != stand_in.device or not torch.equal(original, stand_in)
