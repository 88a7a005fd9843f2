"""All that a forward pass depends on besides its arguments and weights."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from shoestring import Error
from shoestring.torch._memory.tensors import Place, detached, swapped, version_of

_PLAIN = int, float, str, type(None), torch.Tensor


class Setting:
    """The random state, the autocast state, a module's plain attributes and its tensors, now.

    Those that are `steady` are not copied, and so must not be written to.
    """

    def __init__(
        self, device: torch.device, module: nn.Module, copied: list[Place], steady: list[Place]
    ) -> None:
        self._device, self._module = device, module
        self._attributes = [
            (vars(inner), set(vars(inner)), _plain_attributes(inner)) for inner in module.modules()
        ]
        self._random = _random_state(device)
        self._autocast = autocast_state(device)
        self._copies = [((owner, name), owner[name].clone()) for owner, name in copied]
        self._steady = [((owner, name), owner[name]) for owner, name in steady]
        self._versions = [version_of(tensor) for _, tensor in self._steady]

    @property
    def nbytes(self) -> int:
        """What it holds on the device."""
        tensors = [self._random[1], *(tensor for _, tensor in self._copies)]
        return sum(tensor.nbytes for tensor in tensors if tensor.device == self._device)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Goes back to it for a while. What happens meanwhile leaves no trace."""
        for ((_, name), tensor), version in zip(self._steady, self._versions, strict=True):
            if version_of(tensor) != version:
                raise Error(
                    f"{name!r} in {type(self._module).__name__} was changed in place during or "
                    "after its forward pass, which therefore cannot be recomputed; make that "
                    "change out of place, or after the backward pass"
                )
        with ExitStack() as stack:
            stack.enter_context(leaving_no_trace(self._device, self._module))
            for own, names, values in self._attributes:
                _put_back(own, names, values)
            _set_random_state(self._device, self._random)
            for kind, is_enabled, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            stack.enter_context(swapped(self._steady))
            stack.enter_context(swapped((place, t.clone()) for place, t in self._copies))
            yield


@contextmanager
def leaving_no_trace(device: torch.device, module: nn.Module) -> Iterator[None]:
    """Undoes all draws, and all assignments to attributes within the module."""
    state = _random_state(device)
    attributes = [(vars(inner), vars(inner).copy()) for inner in module.modules()]
    try:
        yield
    finally:
        _set_random_state(device, state)
        for own, earlier in attributes:
            _put_back(own, earlier, earlier)


def cut_attributes(module: nn.Module) -> None:
    """Takes away the history of the tensors that a forward pass has left on the module."""
    for inner in module.modules():
        vars(inner).update(_plain_attributes(inner))


def autocast_state(device: torch.device) -> tuple[tuple[str, bool, torch.dtype], ...]:
    """For the CPU and the device."""
    kinds = sorted({"cpu", device.type})
    return tuple((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds)


def _put_back(own: dict[str, Any], names: Iterable[str], values: dict[str, Any]) -> None:
    own.update(values)
    for name in own.keys() - names:
        del own[name]


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Tensors lose their history, which would keep an earlier step alive."""
    return {
        name: value if getattr(value, "grad_fn", None) is None else detached(value, True)
        for name, value in vars(module).items()
        if isinstance(value, _PLAIN)
    }


_RandomState = tuple[tuple[object, ...], torch.Tensor, torch.Tensor | None, Any]


def _random_state(device: torch.device) -> _RandomState:
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), torch.get_rng_state(), own, np.random.get_state(legacy=False)


def _set_random_state(device: torch.device, state: _RandomState) -> None:
    random.setstate(state[0])
    torch.set_rng_state(state[1])
    np.random.set_state(state[3])
    if state[2] is not None:
        torch.get_device_module(device).set_rng_state(state[2], device)
