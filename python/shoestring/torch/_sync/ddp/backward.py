"""Averaging the gradients of one backward pass."""

import math
from collections.abc import Mapping

import torch

from shoestring import NonFinite, Unsupported
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.ddp.feedback import GradientFeedback
from shoestring.torch._sync.reducer import Reducer


class BackwardPass:
    """Takes DDP's buckets, and sets `done` when they hold the means.

    DDP's buckets change after a run's first step, so packets that followed them would differ in a
    resumed run. The reducer has buckets of its own, and each starts once it is full.

    Args:
        reducer: Does the averaging.
        feedback: Keeps its residuals.
        scale: Of the loss. Residuals are kept unscaled, so they outlast a change of it.
        join_channel: If given, the mean is over those of its ranks that have not run out of data.
    """

    def __init__(
        self,
        reducer: Reducer,
        feedback: GradientFeedback,
        scale: float,
        join_channel: Channel | None,
    ) -> None:
        self.done = torch.futures.Future()
        self._reducer, self._feedback, self._scale, self._join_channel = (
            reducer,
            feedback,
            scale,
            join_channel,
        )
        self._gradients: dict[str, torch.Tensor] = {}
        self._waiting = {index: set(names) for index, names in enumerate(reducer.names)}
        self._copies: list[torch.cuda.Event] = []
        # For a rank that has joined, DDP calls the hook with zeros, from outside autograd.
        self._has_data = torch._C._current_graph_task_id() != -1

    def add(self, gradients: dict[str, torch.Tensor], is_last: bool) -> None:
        """Takes one of DDP's buckets."""
        self._gradients |= gradients
        for name, gradient in gradients.items():
            self._feedback.before_sending(name)
            self._reducer.values[name].copy_(gradient, non_blocking=gradient.is_cuda)
        self._copies += [stream.record_event() for stream in _streams_of(gradients)]
        for index, names in list(self._waiting.items()):
            names.difference_update(gradients)
            if not names:
                del self._waiting[index]
                self._reducer.start(index, self._prepare)
        if is_last:
            self._reducer.later(self._finish)

    def _prepare(self, names: list[str]) -> None:
        for copy in list(self._copies):
            copy.synchronize()
        for name in names:
            if self._scale != 1:
                self._reducer.values[name].div_(self._scale)
            self._feedback.offer(name)

    def _finish(self) -> None:
        try:
            with self._reducer.waiting.running():
                self._write_back()
        except Exception as error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _write_back(self) -> None:
        try:
            self._reducer.finish()
            is_finite = True
        except NonFinite:  # The program sees NaN, as under plain DDP, and may skip the step.
            is_finite = False
        if missing := set().union(*self._waiting.values()):
            raise Unsupported(f"DDP has passed on no gradient for {min(missing)!r}")
        factor = self._scale
        if self._join_channel:
            have_data = self._join_channel.gather(bytes([self._has_data]))
            factor *= len(have_data) / max(have_data.count(b"\1"), 1)
        for name, gradient in self._gradients.items():
            mean = self._reducer.means[name]
            if not is_finite:
                mean.fill_(math.nan)
            elif factor != 1:
                mean.mul_(factor)
            if gradient.dtype == torch.float16:  # A residual must not cause an overflow.
                mean.clamp_(-65504, 65504)
            gradient.copy_(mean, non_blocking=gradient.is_cuda)
        if is_finite:
            self._feedback.after_sending(self._gradients, self._scale)
        else:
            self._feedback.after_overflow()
        for stream in _streams_of(self._gradients):
            stream.synchronize()


def _streams_of(tensors: Mapping[str, torch.Tensor]) -> list[torch.cuda.Stream]:
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in devices]
