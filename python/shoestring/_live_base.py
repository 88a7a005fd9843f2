"""Telling a base that was never copied, and so has moved along with the model."""

import math
from typing import Any

import numpy as np

from shoestring._arrays import Arrays, named_items
from shoestring._errors import WrongBase
from shoestring._views import is_torch


def check_base_is_apart(tensors: Arrays, base: Arrays, *, has_residual: bool) -> None:
    """Raises if the tensors are the base's own memory, so that no update could show.

    Scalars do not count, as a program binds those anew, and nor do empty tensors. Nor does a packet
    of under half the base, which may be of frozen layers. Giving one object as both says that
    nothing has changed. A caller that `has_residual` may want to send just that, and can also say
    so by giving the base's very arrays in another container.
    """
    if tensors is base:
        return
    twins = dict(named_items(base, "base"))
    olds = twins.values()
    places: set[object] = set()
    own = []
    for name, array in named_items(tensors, "tensors"):
        if not getattr(array, "shape", ()) or not _size_of(array):
            continue
        own.append((name, array))
        if name not in twins:  # A wrapper has renamed it.
            places = places or set(map(_place_of, olds))
        place = _place_of(array)
        if place is None or (
            place != _place_of(twins[name]) if name in twins else place not in places
        ):
            return
    if has_residual and all(array is twins.get(name) for name, array in own):
        return
    if not own or 2 * sum(_size_of(array) for _, array in own) < sum(map(_size_of, olds)):
        return
    raise WrongBase(
        "every tensor is its base's own memory, so the packet would hold no update; a state_dict() "
        "or a dict's copy() moves along with the model, so take the base with shoestring.Base "
        "or copy.deepcopy"
    )


def _size_of(array: Any) -> int:
    return math.prod(getattr(array, "shape", ()))


def _place_of(array: Any) -> tuple[object, ...] | None:
    """Gives None for an array that cannot change, or whose memory is not known."""
    if isinstance(array, np.ndarray):
        return ("cpu", array.ctypes.data, array.shape) if array.flags.writeable else None
    if not is_torch(array) or array.is_meta or array.is_nested or "sparse" in str(array.layout):
        return None
    return str(array.device), array.data_ptr(), tuple(array.shape)
