"""Saves and restores the state of random generators."""

import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

# The objects behind the functions of `random` and `np.random`.
_PYTHON_GENERATOR, _NUMPY_GENERATOR = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]


class RandomState:
    """The present state of the generators of Python, NumPy, torch and the device, and of others."""

    def __init__(self, device: torch.device, generators: Iterable[Any]) -> None:
        self._device, self.generators = device, list(generators)
        self._python, self._numpy = random.getstate(), _numpy_state()
        self._states = [(g, _get_state(g)) for g in (torch.default_generator, *self.generators)]
        if device.type != "cpu":
            self._own = torch.get_device_module(device).get_rng_state(device)

    @property
    def nbytes(self) -> int:
        """The bytes that it holds on the device."""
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
                _set_state(generator, state)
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


def _get_state(generator: Any) -> Any:
    """Gives the state of a generator of Python, NumPy or torch."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    is_numpy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_numpy else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    """Puts back a state that `_get_state` has given."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
