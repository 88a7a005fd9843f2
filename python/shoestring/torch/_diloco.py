"""DiLoCo: ranks train apart, and now and then take one outer step together."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error, NonFinite
from shoestring._arguments import Effort, count, real
from shoestring.torch import _buffers
from shoestring.torch._channel import Channel
from shoestring.torch._reducer import Reducer, Settings
from shoestring.torch._saved import check_label, check_tensors, labelled


class DiLoCo:
    """Call `step()` after each step of your own optimizer. Every rank makes one at the same point.

    All ranks then start from the first one's parameters and buffers.

    Args:
        model: Not wrapped in DDP, unless that is over other ranks than `group`.
        local_steps: Between outer steps.
        ratio: What a rank's parameters have moved takes their bytes over this. The default is 100.
        max_bytes: Or it takes this many.
        outer_lr: The rate of the outer step, which is SGD with Nesterov momentum.
        outer_momentum: Its momentum.
        group: The ranks to average over. The default is all.
        sharded: As in `compress_gradients`.
        effort: As in `shoestring.pack`.
        threads: As in `shoestring.pack`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        local_steps: int,
        *,
        ratio: float | None = None,
        max_bytes: int | str | None = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        group: dist.ProcessGroup | None = None,
        sharded: bool | None = None,
        effort: Effort = "best",
        threads: int | None = None,
    ) -> None:
        self._model, self._local_steps = model, count("local_steps", local_steps)
        self._rate, self._beta = real("outer_lr", outer_lr), real("outer_momentum", outer_momentum)
        if not (self._local_steps >= 1 and 0 < self._rate < math.inf and 0 <= self._beta < 1):
            raise Error("local_steps and outer_lr must be above 0, and outer_momentum in [0, 1)")
        if not isinstance(model, torch.nn.Module):
            raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not parameters:
            raise Error("the model has no parameter that requires a gradient")

        self._channel = channel = Channel(group)
        buffers = _buffers.buffers_of(model)
        tensors = {**dict(model.named_parameters()), **buffers}
        layout = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
        channel.check_same("their models", layout)
        channel.check_same("DiLoCo's settings", (self._local_steps, self._rate, self._beta))
        settings = Settings(ratio, max_bytes, sharded, effort, threads)
        self._reducer = Reducer(parameters, channel, settings)
        for tensor in tensors.values():
            channel.broadcast(tensor)

        self._steps = 0
        self._buffers = {name: _copy(buffer, buffer.dtype) for name, buffer in buffers.items()}
        self._anchors = {
            name: _copy(parameter, torch.promote_types(parameter.dtype, torch.float32))
            for name, parameter in parameters.items()
        }
        self._momenta = {name: torch.zeros_like(anchor) for name, anchor in self._anchors.items()}
        self._loads = _LoadWatch(model)

    @property
    def bytes_sent(self) -> int:
        """By this rank in each outer step, buffers aside."""
        return self._reducer.bytes_sent

    def step(self) -> bool:
        """Counts a local step, and gives whether an outer step has followed. Raises as `sync`."""
        if self._loads.seen:
            raise Error(
                "weights were loaded after DiLoCo was made, and would count as a local step; load "
                "them before you make it, or load its own state dict too"
            )
        self._loads.stop()
        self._steps += 1
        if self._steps < self._local_steps:
            return False
        self.sync()
        return True

    @torch.no_grad()
    def sync(self) -> None:
        """Takes an outer step now, unless there has been no local step. All ranks then agree.

        Raises:
            NonFinite: On every rank, if one has diverged. Nothing has changed.
        """
        if self._steps == 0:
            return
        parameters = dict(self._model.named_parameters())  # Loading may have replaced them.
        for name, parameter in parameters.items():
            if parameter.requires_grad and name not in self._anchors:
                raise Error(f"{name!r} was not trained when DiLoCo was made; make a new one")
        buffers = _buffers.buffers_of(self._model)
        mean_buffers = _buffers.mean_of(buffers, self._buffers, self._channel)
        for index, names in enumerate(self._reducer.names):
            for name in names:
                parameter, anchor = parameters[name], self._anchors[name]
                # The local steps have started from the anchor as it was rounded.
                start = anchor.to(parameter.dtype).to(anchor.dtype)
                torch.sub(start, parameter.cpu(), out=self._reducer.inputs[name])
            self._reducer.start(index)
        if not self._reducer.finish():
            raise NonFinite("the parameters of some rank hold a NaN or an infinity")

        for name, mean in self._reducer.means.items():
            # No operation here may be fused, as `alpha=` is on some CPUs, or ranks would drift.
            momentum = self._momenta[name].mul_(self._beta).add_(mean)
            self._anchors[name].sub_((momentum * self._beta).add_(mean).mul_(self._rate))
            parameters[name].copy_(self._anchors[name])
        for name, mean in mean_buffers.items():
            buffers[name].copy_(mean)
        self._buffers, self._steps = {**self._buffers, **mean_buffers}, 0

    def state_dict(self) -> dict[str, Any]:
        """Gives this rank's state. Save its model and its own optimizer beside it."""
        tensors = {
            field: {name: tensor.clone() for name, tensor in own.items()}
            for field, own in self._fields().items()
        }
        return labelled("DiLoCo", steps=self._steps, **tensors, **self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what this rank's `state_dict` gave, or raises and changes nothing."""
        check_label("DiLoCo", state)
        steps = count("the saved steps", state.get("steps"))
        for field, own in self._fields().items():
            check_tensors(field, state, own, finite=field != "buffers")
        self._reducer.load_state_dict(state)
        for field, own in self._fields().items():
            for name, tensor in own.items():
                tensor.copy_(state[field][name])
        self._steps = steps
        self._loads.stop()

    def _fields(self) -> dict[str, dict[str, torch.Tensor]]:
        return {"anchors": self._anchors, "momenta": self._momenta, "buffers": self._buffers}


class _LoadWatch:
    """Notes a `load_state_dict` on any part of a model, until it is stopped."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.seen = False
        self._hooks = [part.register_load_state_dict_post_hook(self) for part in model.modules()]

    def __call__(self, *_: object) -> None:
        self.seen = True

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A copy of the model has a watch that nobody reads.

    def stop(self) -> None:
        """Also forgets what it has seen."""
        self.seen = False
        while self._hooks:
            self._hooks.pop().remove()


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype, copy=True)
