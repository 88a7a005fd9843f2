"""A communication hook for DistributedDataParallel."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring import Error, Unsupported
from shoestring._arguments import Effort
from shoestring.torch._channel import Channel
from shoestring.torch._reducer import Reducer, Settings
from shoestring.torch._saved import check_label, labelled


def compress_gradients(
    model: DistributedDataParallel,
    *,
    ratio: float | None = None,
    max_bytes: int | str | None = None,
    scaler: Any = None,
    sharded: bool | None = None,
    effort: Effort = "best",
    threads: int | None = None,
) -> "GradientCompression":
    """Makes the model average its gradients as packets. Call it on every rank, before training.

    Args:
        model: One with no other communication hook.
        ratio: A rank's gradients take their own bytes over this. The default is 100.
        max_bytes: Or they take this many in each step.
        scaler: The `GradScaler`, if the loss is scaled.
        sharded: Whether each rank averages one share, so that its traffic does not grow with the
            number of ranks. By default they do if there are more than four.
        effort: As in `shoestring.pack`.
        threads: As in `shoestring.pack`.

    Returns:
        The hook's state, for checkpoints.
    """
    model = getattr(model, "_orig_mod", model)  # from under `torch.compile`
    parameters = _parameters_of(model)
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise Error(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    settings = Settings(ratio, max_bytes, sharded, effort, threads)
    reducer = Reducer(parameters, Channel(model.process_group), settings)
    state = GradientCompression(reducer, parameters, scaler)
    try:  # The model's own method keeps the state in the model, which then cannot be copied.
        dist._register_comm_hook(model.reducer, state, _hook)
    except RuntimeError as error:
        raise Error("this model already has a communication hook") from error
    return state


class GradientCompression:
    """What `compress_gradients` gives. Each rank has a state of its own."""

    def __init__(self, reducer: Reducer, parameters: Mapping[str, Any], scaler: Any) -> None:
        self._reducer, self._scaler = reducer, scaler
        self._names = {parameter: name for name, parameter in parameters.items()}

    @property
    def bytes_sent(self) -> int:
        """By this rank in each step."""
        return self._reducer.bytes_sent

    def state_dict(self) -> dict[str, Any]:
        """Gives this rank's residuals."""
        return labelled("GradientCompression", **self._reducer.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what this rank's `state_dict` gave, or raises and changes nothing."""
        check_label("GradientCompression", state)
        self._reducer.load_state_dict(state)

    def _take(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if bucket.index() == 0:
            self._step = _Step(self._reducer, self._scaler.get_scale() if self._scaler else 1.0)
        try:
            names = [self._names[parameter] for parameter in bucket.parameters()]
        except KeyError:
            raise Unsupported("freeze parameters before you wrap the model in DDP") from None
        self._step.add(dict(zip(names, bucket.gradients(), strict=True)), bucket.is_last())
        return self._step.done


def _hook(
    state: GradientCompression, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()

    def give_buffer(done: torch.futures.Future) -> torch.Tensor:
        done.wait()  # DDP learns of an error only if a callback raises it.
        return buffer

    return state._take(bucket).then(give_buffer)


class _Step:
    """One backward pass.

    DDP's buckets change after a run's first step, so packets that followed them would differ in a
    resumed run. The reducer has buckets of its own, and each starts once it is full.
    """

    def __init__(self, reducer: Reducer, scale: float) -> None:
        self.done = torch.futures.Future()
        self._reducer, self._scale = reducer, scale
        self._gradients: dict[str, torch.Tensor] = {}
        self._waiting = {index: set(names) for index, names in enumerate(reducer.names)}
        self._copies: list[torch.cuda.Event] = []

    def add(self, gradients: dict[str, torch.Tensor], is_last: bool) -> None:
        """Takes one of DDP's buckets."""
        self._gradients |= gradients
        for name, gradient in gradients.items():
            self._reducer.inputs[name].copy_(gradient, non_blocking=gradient.is_cuda)
        self._copies += [stream.record_event() for stream in _streams_of(gradients)]
        for index, names in list(self._waiting.items()):
            names.difference_update(gradients)
            if not names:
                del self._waiting[index]
                self._reducer.start(index, self._prepare)
        if is_last:
            self._reducer.later(self._finish)

    def _prepare(self, inputs: torch.Tensor) -> None:
        for copy in list(self._copies):
            copy.synchronize()
        if self._scale != 1:  # Residuals are unscaled, so they outlast a change of scale.
            inputs.div_(self._scale)

    def _finish(self) -> None:
        try:
            self._write_back()
        except Exception as error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _write_back(self) -> None:
        is_finite = self._reducer.finish()
        if missing := set().union(*self._waiting.values()):
            raise Unsupported(f"DDP has passed on no gradient for {min(missing)!r}")
        for name, gradient in self._gradients.items():
            mean = self._reducer.means[name]
            if not is_finite:
                mean.fill_(math.nan)
            elif self._scale != 1:
                mean.mul_(self._scale)
            if gradient.dtype == torch.float16:  # A residual must not cause an overflow.
                mean.clamp_(-65504, 65504)
            gradient.copy_(mean, non_blocking=gradient.is_cuda)
        for stream in _streams_of(self._gradients):
            stream.synchronize()


def _streams_of(tensors: Mapping[str, torch.Tensor]) -> list[torch.cuda.Stream]:
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in devices]


def _parameters_of(model: DistributedDataParallel) -> dict[str, torch.Tensor]:
    """Gives those that DDP averages, last first, as a backward pass reaches them."""
    if not isinstance(model, DistributedDataParallel):
        raise Error(f"expected a DistributedDataParallel model, not {type(model).__name__}")
    if getattr(model, "_use_python_reducer", False):
        raise Unsupported("leave out optimize_ddp='python_reducer', under which DDP has no buckets")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise Unsupported("leave out skip_all_reduce_unused_params; such parameters take no room")
    for name, module in model.module.named_modules():
        if getattr(module, "sparse", False) is True and hasattr(module, "num_embeddings"):
            raise Unsupported(f"embedding {name!r} has sparse gradients; give it sparse=False")
    return {
        name: parameter
        for name, parameter in reversed(list(model.module.named_parameters()))
        if parameter.requires_grad and name not in model.parameters_to_ignore
    }
