"""One training step that follows a schedule.

The model builds its usual graph, so gradients are summed in the usual order and each hook fires
once. Only the tensors that the graph saves are missing, until a backward pass asks for one.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import nn

from shoestring import Error
from shoestring.torch._memory.record import Gap, Record, Unrepeatable
from shoestring.torch._memory.saving import Saved, Unpack, activation_bytes, keeper, saving
from shoestring.torch._memory.script import Pass, Script
from shoestring.torch._memory.setting import Keeping
from shoestring.torch._memory.stages import Call, intercepting, name_of
from shoestring.torch._memory.tensors import (
    Outputs,
    modules_in,
    nbytes_of,
    tensors_within,
    weights_of,
)
from shoestring.torch._memory.writers import WriteConflict

_OTHER_VALUES = (
    "gave other values when it was recomputed. Something that it reads has changed since its "
    "forward pass, such as a weight written through `.data`, or state that fit_memory cannot reach"
)


class Outgrown(BaseException):
    """Stops a forward pass that needs more than was measured. `except Exception` misses it."""


class Step:
    """Runs the forward pass. The graph then keeps it alive.

    Attributes:
        is_outgrown: The forward pass was stopped, by whatever exception came out of it.
    """

    def __init__(self, model: nn.Module, script: Script, keeping: Keeping) -> None:
        self.is_outgrown = False
        self._model, self._script, self._keeping = model, script, keeping
        self._records: dict[int, Record] = {}
        self._calls: list[int] = []  # those that have run
        self._later: deque[Pass] | None = None  # from the first recomputation
        self._following: dict[int, int] = {}  # the call that ran after each
        self._last = Outputs()
        self._keep = keeper()
        self._room = script.outside_bytes * script.growth  # in the call that runs, or outside
        self._without_gradient: list[nn.Parameter] | None = None  # when the backward pass began
        self._had_gradients = False
        self._verdicts: list[tuple[nn.Module, torch.Tensor]] = []  # that a device has yet to give
        self._lock = threading.RLock()

    def run(self, forward: Callable[[], Any], stages: list[nn.Module]) -> Any:
        """Gives the model's result."""
        with intercepting(stages, self._handle), saving(self._pack):
            result = forward()
        if self.is_outgrown:  # The model has caught it.
            raise Outgrown
        tensors = tensors_within(result)
        self._spend(nbytes_of(tensors))
        if self._records:
            self._check_records()
            begin = partial(_begin_backward, weakref.ref(self))
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(begin)
        return result

    def begin_backward(self) -> None:
        """Finds what can be found before any gradient has been written."""
        if self._without_gradient is None:
            weights = weights_of(modules_in(self._model))
            trained = [weight for weight in weights if weight.requires_grad]
            self._without_gradient = [weight for weight in trained if weight.grad is None]
            self._had_gradients = len(self._without_gradient) < len(trained)
            try:
                self._check_records()
            except Error:
                self._later = deque()
                raise

    def _handle(self, call: Call) -> Any:
        """Runs the call, and drops what it saves unless the script keeps it."""
        visits, start = self._script.visits, self._calls[-1] + 1 if self._calls else 0
        found = (i for i in range(start, len(visits)) if visits[i].module is call.module)
        if (index := next(found, None)) is None:
            self.outgrow()
        visit, growth = visits[index], self._script.growth
        if nbytes_of(call.tensors.values()) > visit.input_bytes * growth:
            self.outgrow()
        self._calls.append(index)
        outside, self._room = self._room, visit.saved_bytes * growth

        if self._script.first[index].kind == "Fe" or not visit.is_repeatable:
            result = call.run()
        else:
            links = self._last.links(call.leaves)
            record = Record(call, visit, links, self._keeping)
            # It keeps its input in place of the calls that were skipped, too.
            if any(kind != "Fn" for kind, _ in self._script.first[start : index + 1]):
                record.hold({place: call.leaves[place] for place in links}, is_in_use=True)
            # The graph holds its hooks, and must not hold a record that has been used.
            self._records[index] = record
            with saving(partial(self._leave_gap, index, self._fill)), record.watching():
                result = call.run()
            record.finish(result)
        self._room = outside
        self._last = Outputs(result if visit.is_repeatable else None)
        return result

    def _pack(self, tensor: torch.Tensor) -> Unpack:
        self._spend(activation_bytes(tensor))
        return self._keep(tensor)

    def _leave_gap(self, index: int, fill: Callable[[Gap], Saved], tensor: torch.Tensor) -> Unpack:
        self._spend(activation_bytes(tensor))
        return self._records[index].pack(tensor, fill)

    def _spend(self, nbytes: int) -> None:
        self._room -= nbytes
        if self._room < 0:
            self.outgrow()

    def outgrow(self) -> NoReturn:
        """Stops the forward pass."""
        self.is_outgrown = True
        self._records.clear()
        raise Outgrown

    def _check_records(self) -> None:
        for record in (record for record in self._records.values() if record.last_gap >= 0):
            try:
                record.check()
            except Unrepeatable as cause:
                raise Error(f"{name_of(self._model, record.visit.module)} {cause}") from None

    def _fill(self, gap: Gap) -> Saved:
        with self._lock:
            self.begin_backward()
            if self._later is None:
                self._later = deque(self._script.later_among(set(self._calls)))
                self._following = dict(pairwise(self._calls))
            while gap.saved is None:
                if not self._later:
                    raise Error("an earlier backward pass has failed while it was recomputing")
                now = self._later.popleft()
                try:
                    self._run_again(now, self._later[0].call if self._later else None)
                except BaseException as error:
                    self._later.clear()
                    if isinstance(error, Unrepeatable):
                        self._refuse(self._script.visits[now.call].module, str(error))
                    if isinstance(error, WriteConflict):
                        stage = self._script.visits[now.call].module
                        self._refuse(stage, f"cannot be recomputed, as {error}")
                    raise
            return gap.saved

    def _run_again(self, now: Pass, coming: int | None) -> None:
        if (record := self._records.get(now.call)) is None:
            return  # It is never recomputed.
        is_followed = coming is not None and coming == self._following.get(now.call)
        heir = self._records.get(self._following[now.call]) if is_followed else None
        needs_outputs = heir is not None and bool(heir.links)
        outputs, digest = record.run(now.kind, needs_outputs=needs_outputs)
        self._judge(record.visit.module, digest.differs(record.digest))
        if heir is not None:
            inputs = {place: outputs[source] for place, source in heir.links.items()}
            heir.hold(inputs, is_in_use=False)
        if now.kind == "Fe":
            del self._records[now.call]

    def _judge(self, stage: nn.Module, differs: torch.Tensor | bool) -> None:
        """Waits for a device only once, when the backward pass ends."""
        if isinstance(differs, bool) or not _can_defer(self._keeping.device):
            if differs:
                raise Unrepeatable(_OTHER_VALUES)
            return
        if not self._verdicts:
            torch.autograd.Variable._execution_engine.queue_callback(self._hear_verdicts)
        self._verdicts.append((stage, differs))

    def _hear_verdicts(self) -> None:
        verdicts, self._verdicts = self._verdicts, []
        found = torch.stack([differs for _, differs in verdicts]).tolist()
        if True in found:
            self._refuse(verdicts[found.index(True)][0], _OTHER_VALUES)

    def _refuse(self, stage: nn.Module, cause: str) -> NoReturn:
        """Takes back the gradients that this backward pass has made."""
        for weight in self._without_gradient or ():
            weight.grad = None
        outcome = (
            "Part of this backward pass was added to earlier gradients, so zero them"
            if self._had_gradients
            else "The model's gradients are as they were"
        )
        raise Error(f"{name_of(self._model, stage)} {cause}. {outcome}") from None


def _can_defer(device: torch.device) -> bool:
    return bool(device.type != "cpu" and torch._C._current_graph_task_id() != -1)


def _begin_backward(step: "weakref.ref[Step]", _: Any) -> None:
    if (alive := step()) is not None:
        alive.begin_backward()
