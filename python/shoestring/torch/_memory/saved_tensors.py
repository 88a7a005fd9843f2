"""Intercepts the tensors that autograd saves for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shoestring import Error, Unsupported
from shoestring.torch._memory.tensors import version_of

Unpack = Callable[[], torch.Tensor]


class Saved:
    """A saved tensor, with the check for writes in place that autograd skips under hooks."""

    __slots__ = "_tensor", "_version"

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = version_of(tensor)

    def __call__(self) -> torch.Tensor:
        """Gives the tensor, or raises if it has been changed in place."""
        if version_of(self._tensor) != self._version:
            raise ChangedInPlace(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self._tensor.dtype} tensor of {list(self._tensor.shape)}"
            )
        return self._tensor


class ChangedInPlace(Error, RuntimeError):
    """Is also a `RuntimeError`, which is what torch raises for a plain model."""


def current_packer() -> Callable[[torch.Tensor], Unpack]:
    """Gives a function that saves a tensor as autograd would now, as under `save_on_cpu`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return Saved
    pack, unpack = hooks
    return lambda tensor: partial(unpack, pack(tensor))


def intercept_saves(pack: Callable[[torch.Tensor], Unpack | None]) -> Any:
    """Gives a context in which the graph holds what `pack` gives in each saved tensor's place."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, pack), _unpack)


def activation_bytes(tensor: torch.Tensor) -> int:
    """Gives the bytes of a saved tensor, or 0 for a weight or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    is_weight = type(base) is not torch.Tensor and isinstance(base, nn.Parameter)
    return 0 if is_weight else int(tensor.numel() * tensor.element_size())


def refuse_dropped(*_: Any) -> NoReturn:
    """Raises, for a backward pass that has come to a tensor which cannot be recomputed."""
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
