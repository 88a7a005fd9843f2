"""Telling which of a model's arguments may change its sizes."""

import enum
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from shoestring.torch._memory.tensors import leaves_within

Values = tuple[Hashable, ...]

_PROOFS = 3  # numbers that have given the very same sizes, after which a number merely counts
_MANY = 8  # values of any kind that have fitted, after which others are taken to
_SPAN = 4  # That holds from this share of the least number to this many times the greatest.


def described(arguments: Any) -> tuple[Hashable, Values]:
    """Gives what always needs a plan of its own, such as shapes, and the plain values that may."""
    kinds: list[Any] = []
    values: list[Any] = []
    for leaf in leaves_within(arguments):
        if isinstance(leaf, torch.Tensor):
            kinds.append(kind_of_tensor(leaf))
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
    return (pytree.tree_structure(arguments), tuple(kinds)), tuple(values)


def kind_of_tensor(tensor: torch.Tensor) -> Any:
    """All but its values."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class Coverage:
    """The plain values that a plan is known, or safely taken, to hold for."""

    def __init__(self, values: Values) -> None:
        self._seen = [{value} for value in values]
        self._same = [{value} for value in values]  # those with the very sizes that were measured

    def add(self, values: Values, *, is_same: bool) -> None:
        """Takes values whose sizes are no larger than the plan's."""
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
        return len(seen) >= _MANY
    sizes = [abs(number) for number in seen if not isinstance(number, str)]
    is_proven = len(same) >= _PROOFS or len(seen) >= _MANY
    return is_proven and min(sizes) / _SPAN <= abs(value) <= max(sizes) * _SPAN
