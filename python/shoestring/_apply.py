"""Patching a live model in place."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoestring import _core
from shoestring._arguments import Data, thread_count, to_bytes
from shoestring._arrays import Arrays, named_items, to_core
from shoestring._errors import Unsupported
from shoestring._views import host_view, is_torch, naming


def apply(data: Data, tensors: Arrays, *, threads: int | None = None) -> None:
    """Writes a packet's values into the tensors, with no second copy of them. All or nothing.

    Args:
        data: A packet, trusted or not. With no base, it is a full copy and replaces the values.
        tensors: The packet's base, as writable NumPy arrays or torch tensors, such as a model's
            `state_dict()`. Tied ones are patched once. Those on a GPU go by way of host memory.
        threads: As for `pack`. The result does not depend on it.

    Raises:
        WrongBase: The tensors are not the packet's base, as after a missed or repeated patch.
        Unsupported: A tensor cannot be written to.
        CorruptPacket: The bytes are cut, damaged or foreign.
    """
    targets = dict(named_items(tensors, "tensors"))
    on_host = {name: _writable(name, array) for name, array in targets.items()}
    arrays = on_host if isinstance(tensors, Mapping) else list(on_host.values())

    def announce() -> None:
        for name, target in targets.items():
            if is_torch(target):
                _announce(target, on_host[name])

    try:
        _core.apply(to_bytes(data), to_core(arrays), thread_count(threads))
        announce()
    except KeyboardInterrupt:
        announce()  # The host's copies are all old or all new, and the tensors must follow them.
        raise


def _writable(name: str, array: Any) -> Any:
    with naming(name):
        if is_torch(array) and array.device.type not in ("cpu", "meta"):
            array = array.detach().cpu()
        carrier, _ = host_view(array)
        if is_torch(array):
            is_in_place = not array.is_conj() and not array.is_neg()
        elif isinstance(array, np.ndarray):
            is_in_place = array.flags.writeable and np.may_share_memory(array, carrier)
            is_in_place = is_in_place or array.size == 0
        else:
            is_in_place = False
        if not is_in_place:
            raise Unsupported("cannot be written in place; give a writable copy, or use unpack")
    return array


def _announce(tensor: Any, on_host: Any) -> None:
    """Lets autograd and compiled graphs see that the tensor has changed."""
    torch = sys.modules["torch"]
    if on_host is not tensor:
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(on_host)
    elif not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
