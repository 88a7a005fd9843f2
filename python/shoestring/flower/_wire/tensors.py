"""Matching a model's tensors with the replica's. Servers and nodes must do this alike."""

import math
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from shoestring._cli.compare.distortion import distance
from shoestring._views import is_extension
from shoestring.flower._wire.records import Tensors, Values

DType: TypeAlias = np.dtype[Any]

# In these roles a reply holds an update, and not new values for the tensor that was sent.
UPDATE_ROLES = ("gradient", "control_variate")


def is_same_list(one: Tensors, other: Tensors) -> bool:
    """Whether positions mean the same in both. One shape that agrees by chance does not tell.

    A tensor of at most one value may take any shape, as an observer's buffers do on first use.
    """
    return one.keys() == other.keys() and all(
        values.shape == other[name].shape or min(values.size, other[name].size) <= 1
        for name, values in one.items()
    )


def are_comparable(one: DType, other: DType) -> bool:
    """Whether a tensor of one dtype can travel as a difference from one of the other."""
    are_numbers = not one.names and not other.names
    return one == other or (are_numbers and (one.kind == "c") == (other.kind == "c"))


def cast(values: Values, dtype: DType) -> Values:
    """Gives the same bits on every CPU, where NumPy's cast of a float out of range does not."""
    with np.errstate(invalid="ignore", over="ignore"):
        if wide(dtype).kind in "fc" or not is_float(values):
            return values.astype(dtype, copy=False)
        whole = np.rint(values.astype(np.float64))
        return np.where(np.abs(whole) < 2.0**62, whole, 0).astype(np.int64).astype(dtype)


def at_most_one(replica: Tensors, names: Collection[str]) -> Tensors:
    """Gives the replica with the named tensors cut off at 1."""
    return {
        name: np.asarray(np.minimum(values, np.ones((), values.dtype))) if name in names else values
        for name, values in replica.items()
    }


def wide(dtype: DType) -> DType:
    """Gives float32 for the floats that Flower cannot compute with."""
    return np.dtype(np.float32) if is_extension(dtype) else dtype


def is_float(values: Values) -> bool:
    """Says so for any width, and for complex numbers."""
    return wide(values.dtype).kind in "fc"


def is_finite(values: Values) -> bool:
    """Whether there is no NaN and no infinity."""
    with np.errstate(invalid="ignore"):
        return not is_float(values) or bool(np.isfinite(values).all())


def is_fraction(values: Values) -> bool:
    """Whether these are real floats from 0 to 1, as probabilities are."""
    if wide(values.dtype).kind != "f" or not values.size:
        return False
    with np.errstate(invalid="ignore"):
        return bool(values.min() >= 0 and values.max() <= 1)


def zeros_like(values: Values, dtype: DType) -> Values:
    """Gives read-only zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), values.shape)


def gap(tensors: Tensors, others: Tensors) -> float:
    """Gives the Euclidean distance over the float tensors of `tensors`."""
    floats = (name for name, values in tensors.items() if is_float(values))
    return math.hypot(*(distance(tensors[name], others[name]) for name in floats))


def length(tensors: Tensors) -> float:
    """Gives the Euclidean length of the float tensors."""
    return gap(tensors, {name: zeros_like(v, v.dtype) for name, v in tensors.items()})
