"""Standing between autograd and the tensors that it saves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shoestring import Error, Unsupported
from shoestring.torch._memory.tensors import version_of

Unpack = Callable[[], torch.Tensor]


class Saved:
    """A tensor for the backward pass. Under hooks, autograd does not check that it is unchanged."""

    __slots__ = "_tensor", "_version"

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = version_of(tensor)

    def __call__(self) -> torch.Tensor:
        """Gives it back."""
        if version_of(self._tensor) != self._version:
            raise ChangedInPlace(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self._tensor.dtype} tensor of {list(self._tensor.shape)}"
            )
        return self._tensor


class ChangedInPlace(Error, RuntimeError):
    """It is a `RuntimeError` in a model that is not fitted."""


def keeper() -> Callable[[torch.Tensor], Unpack]:
    """Gives the way that a tensor would be saved now, such as by the caller's `save_on_cpu`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return Saved
    pack, unpack = hooks
    return lambda tensor: partial(unpack, pack(tensor))


def saving(pack: Callable[[torch.Tensor], Unpack | None]) -> Any:
    """Gives a context in which the graph holds what `pack` gives in each saved tensor's place."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, pack), _unpack)


def activation_bytes(tensor: torch.Tensor) -> int:
    """A weight, or a view of one, counts as nothing."""
    base = tensor if tensor._base is None else tensor._base
    is_weight = type(base) is not torch.Tensor and isinstance(base, nn.Parameter)
    return 0 if is_weight else int(tensor.numel() * tensor.element_size())


def refuse_dropped(*_: Any) -> NoReturn:
    """Stands for a tensor that a pass has dropped, as no backward pass should come to it."""
    raise Unsupported(
        "a stage runs a backward pass within its forward pass, or passes on a tensor by a way that "
        "fit_memory cannot follow; leave that module out of `stages`, or have it return the tensor"
    )


def is_checkpointed() -> bool:
    """Whether `torch.utils.checkpoint` is dropping the tensors that are saved now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@torch._disable_dynamo  # or a compiled function within a stage would have it compiled too
def _pack(pack: Callable[[torch.Tensor], Unpack | None], tensor: torch.Tensor) -> Unpack | None:
    return pack(tensor)


def _unpack(packed: Unpack | None) -> torch.Tensor:
    return (packed or refuse_dropped)()
