"""Runs one training step by a schedule.

The model builds its usual graph, so gradients are summed in the usual order and each hook fires
once. Only the saved tensors of some calls are missing. When the backward pass asks for one, the
step runs the schedule's recomputations until that tensor is back.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import nn

from shoestring import Error
from shoestring.torch._memory.interception import Call, intercept_calls
from shoestring.torch._memory.recomputing.dear_results import DearResults
from shoestring.torch._memory.recomputing.recorded_call import (
    Placeholder,
    RecordedCall,
    Unrepeatable,
)
from shoestring.torch._memory.recomputing.schedule import CallSchedule, ForwardPass
from shoestring.torch._memory.recomputing.stage_state import CaptureOptions
from shoestring.torch._memory.saved_tensors import (
    Saved,
    Unpack,
    activation_bytes,
    current_packer,
    intercept_saves,
)
from shoestring.torch._memory.sharding import is_fsdp
from shoestring.torch._memory.stages import describe_stage
from shoestring.torch._memory.state.modules import modules_in, weights_of
from shoestring.torch._memory.state.writers import WriteConflict
from shoestring.torch._memory.tensors import LastOutputs, nbytes_of, tensors_within

_OTHER_VALUES = (
    "gave other values when it was recomputed. Something that it reads has changed since its "
    "forward pass, such as a weight written through `.data`, or state that fit_memory cannot reach"
)


class PlanOutgrown(BaseException):
    """Stops a forward pass that needs more than was measured. It passes an `except Exception`."""


class Step:
    """One forward pass and its recomputations. The graph keeps it alive for the backward pass.

    Attributes:
        is_outgrown: The pass has outgrown its plan. The model may have caught `PlanOutgrown`, or
            raised another exception in its place.
    """

    def __init__(self, model: nn.Module, schedule: CallSchedule, options: CaptureOptions) -> None:
        self.is_outgrown = False
        self._model, self._schedule, self._options = model, schedule, options
        self._records: dict[int, RecordedCall] = {}
        self._calls: list[int] = []  # the indices of the calls that have run
        self._later: deque[ForwardPass] | None = None  # the recomputations that remain
        self._following: dict[int, int] = {}  # the call that ran after each
        self._last = LastOutputs()
        self._keep = current_packer()
        # The bytes that may still be saved by the running call, or outside the calls.
        self._allowance = schedule.outside_bytes * schedule.growth
        self._without_gradient: list[nn.Parameter] | None = None  # when the backward pass began
        self._had_gradients = False
        self._deferred: list[tuple[nn.Module, torch.Tensor]] = []  # digest checks, still on a GPU
        self._is_sharded = any(is_fsdp(profile.module) for profile in schedule.profiles)
        self._lock = threading.RLock()

    def run(self, forward: Callable[[], Any], stages: list[nn.Module]) -> Any:
        """Runs the forward pass, and gives the model's result."""
        with intercept_calls(stages, self._handle), intercept_saves(self._pack):
            result = forward()
        if self.is_outgrown:  # The model has caught it.
            raise PlanOutgrown
        tensors = tensors_within(result)
        self._count_bytes(nbytes_of(tensors))
        if self._records:
            self._check_records()
            begin = partial(_begin_backward, weakref.ref(self))
            for tensor in tensors:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(begin)
        return result

    def begin_backward(self) -> None:
        """Notes the weights that have no gradient, and checks the records before any gets one."""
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
        """Runs the call, and drops what it saves unless the schedule keeps it."""
        profiles, start = self._schedule.profiles, self._calls[-1] + 1 if self._calls else 0
        found = (i for i in range(start, len(profiles)) if profiles[i].module is call.module)
        if (index := next(found, None)) is None:
            self.stop_as_outgrown()
        profile, growth = profiles[index], self._schedule.growth
        if nbytes_of(call.tensors.values()) > profile.input_bytes * growth:
            self.stop_as_outgrown()
        self._calls.append(index)
        outside, self._allowance = self._allowance, profile.saved_bytes * growth

        if self._schedule.first[index].kind == "Fe" or not profile.is_repeatable:
            result = call.run()
        else:
            links = {} if self._is_sharded else self._last.links(call.leaves)
            record = RecordedCall(call, profile, links, self._options)
            # It keeps its input in place of the calls that were skipped, too.
            if any(kind != "Fn" for kind, _ in self._schedule.first[start : index + 1]):
                record.hold({place: call.leaves[place] for place in links}, is_in_use=True)
            # The graph holds its hooks, and must not hold a record that has been used.
            self._records[index] = record
            if profile.dear and index in self._schedule.partial:
                record.dear = DearResults(profile.dear.operations)
            drop = partial(self._drop, index, partial(self._fill, index))
            with intercept_saves(drop), record.monitoring_hooks(), record.dear or nullcontext():
                result = call.run()
            record.finish(result)
        # The bytes that may still be saved by the running call, or outside the calls.
        self._allowance = outside
        self._last = LastOutputs(result if profile.is_repeatable else None)
        return result

    def _pack(self, tensor: torch.Tensor) -> Unpack:
        self._count_bytes(activation_bytes(tensor))
        return self._keep(tensor)

    def _drop(
        self, index: int, fill: Callable[[Placeholder], Saved], tensor: torch.Tensor
    ) -> Unpack:
        self._count_bytes(activation_bytes(tensor))
        return self._records[index].pack(tensor, fill)

    def _count_bytes(self, nbytes: int) -> None:
        self._allowance -= nbytes
        if self._allowance < 0:
            self.stop_as_outgrown()

    def stop_as_outgrown(self) -> NoReturn:
        """Stops the forward pass, so that the caller can undo it and measure again."""
        self.is_outgrown = True
        self._records.clear()
        raise PlanOutgrown

    def _check_records(self) -> None:
        for record in (record for record in self._records.values() if record.last_dropped >= 0):
            try:
                record.check()
            except Unrepeatable as cause:
                raise Error(
                    f"{describe_stage(self._model, record.profile.module)} {cause}"
                ) from None

    def _fill(self, index: int, placeholder: Placeholder) -> Saved:
        with self._lock:
            self.begin_backward()
            if self._later is None:
                self._later = deque(self._schedule.select_later(set(self._calls)))
                self._following = dict(pairwise(self._calls))
            while placeholder.saved is None:
                if not self._later:
                    raise Error("an earlier backward pass has failed while it was recomputing")
                # FSDP gathers a stage's weights only for its own backward pass. Each call then
                # holds its inputs, and is recomputed alone.
                now = ForwardPass("Fe", index) if self._is_sharded else self._later.popleft()
                try:
                    self._run_again(now, self._later[0].call if self._later else None)
                except BaseException as error:
                    self._later.clear()
                    if isinstance(error, Unrepeatable):
                        self._fail_backward(self._schedule.profiles[now.call].module, str(error))
                    if isinstance(error, WriteConflict):
                        stage = self._schedule.profiles[now.call].module
                        self._fail_backward(stage, f"cannot be recomputed, as {error}")
                    raise
            return placeholder.saved

    def _run_again(self, now: ForwardPass, coming: int | None) -> None:
        if (record := self._records.get(now.call)) is None:
            return  # It is never recomputed.
        is_followed = coming is not None and coming == self._following.get(now.call)
        successor = self._records.get(self._following[now.call]) if is_followed else None
        needs_outputs = successor is not None and bool(successor.links)
        outputs, digest = record.run(now.kind, needs_outputs=needs_outputs)
        self._check_digest(record.profile.module, digest.differs(record.digest))
        if successor is not None:
            inputs = {place: outputs[source] for place, source in successor.links.items()}
            successor.hold(inputs, is_in_use=False)
        if now.kind == "Fe":
            del self._records[now.call]

    def _check_digest(self, stage: nn.Module, differs: torch.Tensor | bool) -> None:
        """Raises if the digests differ. On a GPU, it waits for the answer until backward ends."""
        if isinstance(differs, bool) or not _can_defer(self._options.device):
            if differs:
                raise Unrepeatable(_OTHER_VALUES)
            return
        if not self._deferred:
            torch.autograd.Variable._execution_engine.queue_callback(self._check_deferred_digests)
        self._deferred.append((stage, differs))

    def _check_deferred_digests(self) -> None:
        deferred, self._deferred = self._deferred, []
        found = torch.stack([differs for _, differs in deferred]).tolist()
        if True in found:
            self._fail_backward(deferred[found.index(True)][0], _OTHER_VALUES)

    def _fail_backward(self, stage: nn.Module, cause: str) -> NoReturn:
        """Takes back the gradients that this backward pass has made, and raises `Error`."""
        for weight in self._without_gradient or ():
            weight.grad = None
        outcome = (
            "Part of this backward pass was added to earlier gradients, so zero them"
            if self._had_gradients
            else "The model's gradients are as they were"
        )
        raise Error(f"{describe_stage(self._model, stage)} {cause}. {outcome}") from None


def _can_defer(device: torch.device) -> bool:
    return bool(device.type != "cpu" and torch._C._current_graph_task_id() != -1)


def _begin_backward(step: "weakref.ref[Step]", _: Any) -> None:
    if (alive := step()) is not None:
        alive.begin_backward()
