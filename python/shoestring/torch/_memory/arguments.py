"""Decides which differences in a model's arguments call for another plan."""

import enum
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shoestring.torch._memory.tensors import leaves_within

Values = tuple[Hashable, ...]
Shapes = tuple[tuple[int, ...], ...]

_SAME_SIZE_VALUES = 3  # An argument is taken not to affect sizes once this many gave the same,
_FITTING_VALUES = 8  # or once this many have fitted the plan.
_SPAN = 4  # A number is checked again if it is this many times as large, or as small, as any seen.


def describe_arguments(arguments: Any) -> tuple[Hashable, Shapes, Values]:
    """Splits a call's arguments into their kinds, their tensors' shapes and their plain values.

    The kinds are dtypes, flags and structure, and each combination is measured. The plain values
    are numbers and strings, which may or may not change the sizes.
    """
    kinds: list[Any] = []
    shapes: list[tuple[int, ...]] = []
    values: list[Any] = []
    for leaf in leaves_within(arguments):
        if isinstance(leaf, torch.Tensor):
            kinds.append((leaf.ndim, *describe_tensor(leaf)[1:]))
            shapes.append(tuple(leaf.shape))
        elif isinstance(leaf, np.ndarray):
            kinds.append((leaf.shape, leaf.dtype))
        elif isinstance(leaf, bool | np.bool_ | enum.Enum | torch.dtype | None):
            kinds.append(leaf)
        elif isinstance(leaf, numbers.Real):
            kinds.append(numbers.Real)
            values.append(leaf if leaf == leaf else "nan")
        else:
            kinds.append(type(leaf))
            if isinstance(leaf, str | bytes | slice | range | set | frozenset):
                values.append(repr(leaf))
    return (pytree.tree_structure(arguments), tuple(kinds)), tuple(shapes), tuple(values)


def describe_tensor(tensor: torch.Tensor) -> Any:
    """Gives the properties of a tensor that a plan depends on."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class CoveredValues:
    """The numbers and strings among the arguments for which a plan needs no new check.

    A value is covered if it has been seen to fit. Once enough values have fitted, the argument is
    taken not to affect sizes, as with a step count, and values near those are covered too.
    """

    def __init__(self, values: Values) -> None:
        self._seen = [{value} for value in values]
        self._same = [{value} for value in values]  # those with the very sizes that were measured

    def add(self, values: Values, *, is_same: bool) -> None:
        """Notes values that fit the plan. With `is_same`, they gave exactly the measured sizes."""
        for seen, same, value in zip(self._seen, self._same, values, strict=True):
            seen.add(value)
            if is_same:
                same.add(value)

    def __contains__(self, values: Values) -> bool:
        return all(map(_is_covered, values, self._seen, self._same))


def _is_covered(value: Any, seen: set[Any], same: set[Any]) -> bool:
    if value in seen:
        return True
    if isinstance(value, str):
        return len(seen) >= _FITTING_VALUES
    sizes = [abs(number) for number in seen if not isinstance(number, str)]
    is_proven = len(same) >= _SAME_SIZE_VALUES or len(seen) >= _FITTING_VALUES
    return is_proven and min(sizes) / _SPAN <= abs(value) <= max(sizes) * _SPAN
