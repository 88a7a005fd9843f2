"""Telling a base that was never copied, and so has moved along with the model."""

from typing import Any

import numpy as np

from shoestring._arrays import Arrays, named_items
from shoestring._errors import WrongBase
from shoestring._extra_state import is_opaque
from shoestring._views import is_torch


def check_base_is_apart(tensors: Arrays, base: Arrays | None, *, may_be_a_flush: bool) -> None:
    """Raises if the tensors are the whole base's own memory, so that no update could show.

    Giving one object as both says that nothing has changed. With `may_be_a_flush`, so does giving
    the base's very arrays in another container.
    """
    if base is None or tensors is base:
        return
    twins = dict(named_items(base, "base"))
    pairs = []
    for name, array in named_items(tensors, "tensors"):
        twin = twins.pop(name, None)
        if is_opaque(name, array):
            continue
        if (place := _place_of(array)) is None or place != _place_of(twin):
            return
        pairs.append((array, twin))
    if twins or not pairs or (may_be_a_flush and all(array is twin for array, twin in pairs)):
        return
    raise WrongBase(
        "every tensor is its base's own memory, so the packet would hold no update; a state_dict() "
        "or a dict's copy() moves along with the model, so take the base with copy.deepcopy"
    )


def _place_of(array: Any) -> tuple[object, ...] | None:
    """Gives None for an array that cannot change, or whose memory is not known."""
    if isinstance(array, np.ndarray):
        return ("cpu", array.ctypes.data, array.shape) if array.flags.writeable else None
    if not is_torch(array) or array.is_meta or array.is_nested or "sparse" in str(array.layout):
        return None
    return str(array.device), array.data_ptr(), tuple(array.shape)
