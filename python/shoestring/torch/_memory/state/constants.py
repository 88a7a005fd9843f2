"""Tells a model's data from its state, so that a data set or a vocabulary is not copied.

A *constant* is a large container or array that the last forward pass has left unchanged.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shoestring.torch._memory.tensors import SMALL_TENSOR_VALUES

_LONG = 1024  # entries
MAX_ARRAY = 1 << 20  # values. A step never copies a larger NumPy array.

# The large containers and arrays that the last forward pass has left as they were, by id.
Constants = dict[int, Any]


def is_large(value: Any) -> bool:
    """Whether a container, a tuple or a NumPy array is large enough to count as a constant."""
    return bool(
        value.size > SMALL_TENSOR_VALUES if isinstance(value, np.ndarray) else len(value) > _LONG
    )


class Lengths:
    """Notes the lengths of constants. A long log that seldom grows can pass for a constant."""

    def __init__(self, constants: Iterable[Any]) -> None:
        self._lengths = [(value, len(value)) for value in constants]

    def unchanged(self) -> list[Any]:
        """Gives the constants that still have the same length."""
        return [value for value, length in self._lengths if len(value) == length]

    def restore(self, is_undone: Callable[[Any], bool]) -> None:
        """Removes what has been appended since, from each constant that `is_undone` accepts."""
        for value, length in self._lengths:
            if len(value) <= length or not is_undone(value):
                continue
            for _ in range(len(value) - length):
                if isinstance(value, dict):
                    del value[next(reversed(value))]
                elif isinstance(value, list | deque):
                    value.pop()
