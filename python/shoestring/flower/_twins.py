"""Matching a model's tensors with the replica's. Servers and nodes must do this alike."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from shoestring._compare.distortion import distance
from shoestring._views import is_extension
from shoestring.flower._records import Tensors, Values

# In these roles a reply holds an update, and not new values for the tensor that was sent.
UPDATE_ROLES = ("gradient", "control_variate")


def twins_in(tensors: Tensors, replica: Tensors, counters: Collection[str] = ()) -> Tensors:
    """Gives the tensors that have a twin, in its dtype. Flower's strategies drift to float64."""
    twins = {}
    for name, values in tensors.items():
        twin = replica.get(name)
        if twin is not None and twin.shape == values.shape:
            cast = _cast(values, twin.dtype, is_counter=name in counters)
            if cast is not None:
                twins[name] = cast
    return twins


def is_same_list(one: Tensors, other: Tensors) -> bool:
    """Whether positions mean the same in both. One shape that agrees by chance does not tell."""
    return one.keys() == other.keys() and all(
        values.shape == other[name].shape or values.size == other[name].size == 1
        for name, values in one.items()
    )


def uplink_base(replica: Tensors, roles: Mapping[str, str], is_lossy: bool) -> Tensors:
    """Gives what a reply is packed against.

    A lossy one is in float32 at least, or the mean would lose steps under half a bfloat16 unit.
    """
    base = {}
    for name, values in replica.items():
        dtype = wide(values.dtype) if is_lossy else values.dtype
        if roles.get(name) in UPDATE_ROLES:
            base[name] = np.broadcast_to(np.zeros((), dtype), values.shape)
        else:
            base[name] = values.astype(dtype, copy=False)
    return base


def wide(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Gives float32 for the floats that Flower cannot compute with."""
    return np.dtype(np.float32) if is_extension(dtype) else dtype


def is_float(values: Values) -> bool:
    """Says so for any width, and for complex numbers."""
    return wide(values.dtype).kind in "fc"


def gap(tensors: Tensors, others: Tensors) -> float:
    """Gives the Euclidean distance over the float tensors of `tensors`."""
    floats = (name for name, values in tensors.items() if is_float(values))
    return math.hypot(*(distance(tensors[name], others[name]) for name in floats))


def _cast(values: Values, dtype: np.dtype[np.generic], *, is_counter: bool) -> Values | None:
    if values.dtype == dtype:
        return values
    if "c" in (values.dtype.kind, dtype.kind) and values.dtype.kind != dtype.kind:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        if wide(dtype).kind in "fc":
            return values.astype(dtype)
        reals = values.astype(np.float64)
        whole = np.asarray(np.rint(reals)).astype(dtype)
        # A mean of equal integers is off by rounding alone. Any more, and they are not integers.
        return whole if (np.abs(whole - reals) <= (0.5 if is_counter else 1e-6)).all() else None
