"""Patching a live model in place."""

import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from shoestring import _core
from shoestring._arguments import Data, thread_count, to_bytes
from shoestring._arrays import Arrays, Destination, named_items, to_core
from shoestring._errors import Unsupported
from shoestring._extra_state import is_opaque
from shoestring._interrupts import run_to_the_end
from shoestring._modules import is_module
from shoestring._views import host_view, is_torch, naming, view_key


def apply(data: Data, tensors: Arrays | Any, *, threads: int | None = None) -> list[str]:
    """Writes a packet's values into existing tensors, without making a second copy of them.

    If it raises, no tensor has changed. Nothing else may use the tensors during the call.

    Args:
        data: A packet, which need not be trusted. A packet that has no base, such as a full copy,
            replaces the values of the tensors that it names.
        tensors: The packet's whole base, as a dict or list of writable NumPy arrays or torch
            tensors, or as a torch module. Tied tensors are patched once, and tensors on a GPU go
            by way of host memory. A module's layers get their extra state through
            `set_extra_state`. In a dict, extra state that no longer fits its place is replaced.
        threads: As for `pack`.

    Returns:
        The names of the tensors that it has changed, and of any extra state. In a list, they are
        positions as text.

    Raises:
        WrongBase: The tensors are not the packet's base, as after a missed or repeated patch.
        Unsupported: A tensor cannot be written to.
        CorruptPacket: The bytes are cut short or damaged, or are not a packet.

    Examples:
        >>> import numpy as np, shoestring
        >>> weights = {"w": np.zeros(3)}
        >>> patch = shoestring.pack({"w": np.array([0.0, 5.0, 0.0])}, base=weights)
        >>> shoestring.apply(patch, weights)
        ['w']
        >>> weights["w"]
        array([0., 5., 0.])
    """
    module: Any = tensors if is_module(tensors) else None
    state: Any = tensors if module is None else module.state_dict()
    targets = dict(named_items(state, "tensors"))
    on_host: dict[str, Any] = {}
    copies: dict[object, Any] = {}  # Tied tensors on a device share one, and are patched once.
    for name, array in targets.items():
        key = view_key(array) or name
        if key not in copies:
            copies[key] = array if is_opaque(name, array) else writable_on_host(name, array)
        on_host[name] = copies[key]
    arrays = on_host if isinstance(state, Mapping) else list(on_host.values())

    def finish() -> None:
        for name, target in targets.items():
            if is_torch(target):
                announce(target, on_host[name])
        for name, value in Destination(state, None)(extra_state).items():
            if name in targets:
                _set_extra_state(module, state, name, value)

    changed, extra_state = _core.apply(to_bytes(data), to_core(arrays), thread_count(threads))
    run_to_the_end(finish)
    names = [*changed, *(name for name, *_ in extra_state.export() if name in targets)]
    return [*dict.fromkeys(names)]


def _set_extra_state(module: Any, state: Any, name: str, value: Any) -> None:
    if module is not None:
        module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        return
    layouts = [(getattr(x, "dtype", None), getattr(x, "shape", None)) for x in (state[name], value)]
    was_patched = not is_opaque(name, value) and layouts[0] == layouts[1]
    if not was_patched and isinstance(state, MutableMapping):
        state[name] = value


def writable_on_host(name: str, array: Any) -> Any:
    """Gives the array itself, or a copy of one that is on another device."""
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


def announce(tensor: Any, on_host: Any) -> None:
    """Lets autograd and compiled graphs see that the tensor has changed."""
    torch = sys.modules["torch"]
    if on_host is not tensor:
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(on_host)
    elif not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
