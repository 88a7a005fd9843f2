"""One training step that follows a schedule.

The model builds its usual graph, so gradients are summed in the usual order and each hook fires
once. Only the tensors that the graph saves are missing, until a backward pass asks for one.
"""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from shoestring import Error
from shoestring.recompute import Schedule
from shoestring.torch._memory.setting import Setting
from shoestring.torch._memory.stages import Call
from shoestring.torch._memory.survey import Visit
from shoestring.torch._memory.tensors import Outputs, detached, tensors_in


class Pass(NamedTuple):
    """A forward operation on one call."""

    kind: str  # "Fe", "CF" or "Fn"
    call: int


class Script(NamedTuple):
    """A schedule in terms of calls, of which a stage may have several."""

    visits: Sequence[Visit]
    first: list[Pass]  # one for each call
    later: list[Pass]

    @classmethod
    def of(cls, schedule: Schedule, visits: Sequence[Visit]) -> "Script":
        """Leaves the backward operations to autograd."""
        starts = [call for call, visit in enumerate(visits) if not visit.joins] + [len(visits)]
        passes = []
        for kind, _, number in (op.partition("_") for op in schedule):
            if kind not in ("L", "B"):
                first, *rest = range(starts[int(number)], starts[int(number) + 1])
                passes.append(Pass(kind, first))
                passes += (Pass("Fe" if kind == "Fe" else "Fn", call) for call in rest)
        return cls(visits, passes[: len(visits)], passes[len(visits) :])


class _Gap:
    """Stands in the graph for a saved tensor. The graph owns it, and so frees it as usual."""

    def __init__(self, like: torch.Tensor) -> None:
        self.layout = like.shape, like.dtype
        self.tensor: torch.Tensor | None = None


class _Record:
    """What it takes to run a call again. Inputs from the call before come and go."""

    def __init__(self, call: Call, visit: Visit, links: dict[int, int], setting: Setting) -> None:
        self.links, self.setting = links, setting
        self.gaps: list[weakref.ref[_Gap]] = []
        self.name = type(call.module).__name__
        self._overwritten = visit.overwritten
        tensors = {p: leaf for p, leaf in enumerate(call.leaves) if isinstance(leaf, torch.Tensor)}
        self._needs_grad = {place: tensor.requires_grad for place, tensor in tensors.items()}
        self._call = call._replace(
            leaves=[None if p in tensors else x for p, x in enumerate(call.leaves)]
        )
        self._held: dict[int, tuple[torch.Tensor, int]] = {}  # with their versions
        self.hold({place: tensors[place] for place in tensors.keys() - links}, is_in_use=True)

    def hold(self, tensors: dict[int, torch.Tensor], *, is_in_use: bool) -> None:
        """Keeps inputs, or copies of those that the model is about to overwrite."""
        for place, tensor in tensors.items():
            is_at_risk = is_in_use and place in self._overwritten
            own = tensor.detach().clone() if is_at_risk else tensor.detach()
            self._held[place] = own, own._version

    def run(self, *, keeps_inputs: bool) -> list[torch.Tensor]:
        """Gives the outputs."""
        leaves = self._leaves()
        if not keeps_inputs:
            self._held = {p: held for p, held in self._held.items() if p not in self.links}
        return tensors_in(self._call.run(leaves))

    def _leaves(self) -> list[Any]:
        leaves, made = list(self._call.leaves), {}
        for place, (tensor, version) in self._held.items():
            if tensor._version != version:
                raise Error(
                    f"an input of {self.name} was changed in place after the stage had run, so it "
                    "cannot be recomputed; make that change out of place"
                )
            # Attention takes another path if its query, key and value are not one object.
            is_dense = tensor.layout == torch.strided
            memory = (tensor.data_ptr(), tensor.stride()) if is_dense else place
            key = memory, tensor.shape, self._needs_grad[place]
            if key not in made:
                own = tensor.clone() if place in self._overwritten else tensor
                made[key] = detached(own, self._needs_grad[place])
            leaves[place] = made[key]
        return leaves


class _HasAll(Exception):
    """Ends a recomputation whose output nothing needs."""


class Step:
    """A `Handler` for the forward pass. The graph then keeps it alive."""

    def __init__(self, script: Script, device: torch.device) -> None:
        self._script, self._device = script, device
        self._records: dict[int, _Record] = {}
        self._later = deque(script.later)
        self._calls, self._is_on_script = 0, True
        self._last = Outputs()
        self._lock = threading.RLock()

    def __call__(self, call: Call, run: Callable[[], Any]) -> Any:
        """Runs the call, and drops what it saves unless the script keeps it."""
        index, visits = self._calls, self._script.visits
        self._calls += 1
        if self._is_on_script and (index >= len(visits) or visits[index].module is not call.module):
            self._is_on_script = False
            warnings.warn(
                "other stages run than were measured, so the budget may not hold", stacklevel=1
            )
        if self._is_on_script and call.input_values > visits[index].input_values:
            warnings.warn(
                "a stage's input is larger than was measured, so the budget may not hold",
                stacklevel=1,
            )
        if not self._is_on_script or self._script.first[index].kind == "Fe":
            result = run()
        else:
            self._records[index] = self._record(call, index)
            gaps = self._records[index].gaps

            def leave_gap(tensor: torch.Tensor) -> _Gap:
                gaps.append(weakref.ref(gap := _Gap(tensor)))
                return gap

            with saved_tensors_hooks(leave_gap, self._fill):
                result = run()
        self._last = Outputs(result)
        return result

    def _record(self, call: Call, index: int) -> _Record:
        visit, links = self._script.visits[index], self._last.links(call.leaves)
        record = _Record(call, visit, links, visit.setting(self._device))
        if self._script.first[index].kind == "CF":
            record.hold({place: call.leaves[place] for place in links}, is_in_use=True)
        return record

    def _fill(self, gap: _Gap) -> torch.Tensor:
        with self._lock:
            while gap.tensor is None:
                if not self._later:
                    raise Error("an earlier backward pass has failed while it was recomputing")
                self._run_again(self._later.popleft())
            return gap.tensor

    def _run_again(self, now: Pass) -> None:
        if (record := self._records.get(now.call)) is None:
            return  # The model has stopped short of this call.
        is_followed = bool(self._later) and self._later[0].call == now.call + 1
        heir = self._records.get(now.call + 1) if is_followed else None
        gaps = deque(record.gaps if now.kind == "Fe" else ())

        def save(tensor: torch.Tensor) -> None:
            if now.kind != "Fe":
                return
            gap = gaps.popleft()() if gaps else None
            if gap is not None:
                if gap.layout != (tensor.shape, tensor.dtype):
                    raise _differs(record)
                gap.tensor = tensor.detach()
            if not gaps and heir is None:
                raise _HasAll

        try:
            with torch.enable_grad(), record.setting.again(), suppress(_HasAll):
                with saved_tensors_hooks(save, id):
                    outputs = record.run(keeps_inputs=now.kind == "CF")
                if heir is not None:
                    inputs = {place: outputs[source] for place, source in heir.links.items()}
                    heir.hold(inputs, is_in_use=False)
            if gaps:
                raise _differs(record)
        except BaseException:
            self._later.clear()
            raise
        if now.kind == "Fe":
            del self._records[now.call]


def _differs(record: _Record) -> Error:
    return Error(
        f"{record.name} saved other tensors when it was recomputed; a stage "
        "must depend only on its arguments, weights, buffers and the random state"
    )
