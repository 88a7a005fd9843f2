"""All that a forward pass depends on besides its arguments and weights."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from shoestring.torch._memory.tensors import Place, swapped


class Setting:
    """The random state, the autocast state and these buffers, as they are now."""

    def __init__(self, device: torch.device, buffers: Iterable[Place] = ()) -> None:
        self._device = device
        self._random = _random_state(device)
        self._autocast = autocast_state(device)
        self._buffers = [((owner, name), owner[name].clone()) for owner, name in buffers]

    @property
    def nbytes(self) -> int:
        """What it holds on the device."""
        tensors = [self._random[1], *(tensor for _, tensor in self._buffers)]
        return sum(tensor.nbytes for tensor in tensors if tensor.device == self._device)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Goes back to it for a while. What happens meanwhile leaves no trace."""
        with ExitStack() as stack:
            stack.callback(_set_random_state, self._device, _random_state(self._device))
            _set_random_state(self._device, self._random)
            for kind, is_enabled, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            stack.enter_context(swapped((place, t.clone()) for place, t in self._buffers))
            yield


@contextmanager
def same_randomness_after(device: torch.device) -> Iterator[None]:
    """Undoes all draws."""
    state = _random_state(device)
    try:
        yield
    finally:
        _set_random_state(device, state)


def autocast_state(device: torch.device) -> tuple[tuple[str, bool, torch.dtype], ...]:
    """For the CPU and the device."""
    kinds = sorted({"cpu", device.type})
    return tuple((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds)


_RandomState = tuple[tuple[object, ...], torch.Tensor, torch.Tensor | None]


def _random_state(device: torch.device) -> _RandomState:
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), torch.get_rng_state(), own


def _set_random_state(device: torch.device, state: _RandomState) -> None:
    random.setstate(state[0])
    torch.set_rng_state(state[1])
    if state[2] is not None:
        torch.get_device_module(device).set_rng_state(state[2], device)
