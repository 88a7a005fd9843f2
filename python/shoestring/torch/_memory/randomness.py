"""The state of the generators of random numbers."""

import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from shoestring.torch._memory.objects import set_state, state_of

# The objects behind the functions of `random` and `np.random`.
_PYTHON_GENERATOR, _NUMPY_GENERATOR = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]


class RandomState:
    """That of Python, NumPy, torch and the device, and of further generators, now."""

    def __init__(self, device: torch.device, generators: Iterable[Any]) -> None:
        self._device, self.generators = device, list(generators)
        self._python, self._numpy = random.getstate(), _numpy_state()
        self._states = [(g, state_of(g)) for g in (torch.default_generator, *self.generators)]
        if device.type != "cpu":
            self._own = torch.get_device_module(device).get_rng_state(device)

    @property
    def nbytes(self) -> int:
        """What it holds on the device."""
        tensors = (state for _, state in self._states if isinstance(state, torch.Tensor))
        return sum(tensor.nbytes for tensor in tensors if tensor.device == self._device)

    def restore(self, is_left: Callable[[Any], bool]) -> None:
        """Winds the generators back, except those that `is_left` accepts."""
        if not is_left(_PYTHON_GENERATOR):
            random.setstate(self._python)
        if not is_left(_NUMPY_GENERATOR):
            np.random.set_state(self._numpy)
        for generator, state in self._states:
            if not is_left(generator):
                set_state(generator, state)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)

    def is_current(self) -> bool:
        """Whether nothing has been drawn since, from the generators that all code shares."""
        now = RandomState(self._device, ())
        pairs = [(self._states[0][1], now._states[0][1])]
        pairs += [] if self._device.type == "cpu" else [(self._own, now._own)]
        pickles = {pickle.dumps(state._numpy) for state in (self, now)}  # It may hold arrays.
        is_same = self._python == now._python and len(pickles) == 1
        return is_same and all(torch.equal(*pair) for pair in pairs)


def _numpy_state() -> dict[str, Any]:
    state: dict[str, Any] = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # NumPy reads a tuple twenty times as fast.
        state["state"]["key"] = tuple(state["state"]["key"].tolist())
    return state
