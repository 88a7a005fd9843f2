"""A sharded model's tensors as plain ones, each named after the part of the whole that it is."""

import re
from collections.abc import Mapping
from typing import Any

from shoestring._arguments import Data
from shoestring._arrays import named_items
from shoestring._errors import Error, Unsupported, WrongBase
from shoestring._packet import inspect
from shoestring._views import is_sharded, local, naming

_AXIS = r"\d{1,18}:\d{1,18}/\d{1,18}"
_SHARD = re.compile(rf"(.*)\[({_AXIS}(?:,{_AXIS})*)\]", re.DOTALL)


def own_shards(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the parts of a sharded state dict that this rank is to send. It copies nothing.

    The ranks' results together have each value once. No other rank takes part in the call.

    Args:
        tensors: A state dict with DTensors, such as that of a model under `fully_shard`. Any plain
            tensors in it are taken to be the same on all ranks, and fall to the first.

    Returns:
        Plain tensors for `Publisher`, `pack` or `fingerprint`. A shard's name says where it lies:
        `"w[0:8/16,0:4/4]"` is the first 8 of the 16 rows of `"w"`, and all of its 4 columns.

    Raises:
        Unsupported: A DTensor holds partial sums.

    Examples:
        A tensor that is not sharded keeps its name:

        >>> import numpy as np, shoestring
        >>> shoestring.own_shards({"w": np.zeros(2)})
        {'w': array([0., 0.])}
    """
    items = _items_of(tensors)
    meshes = [tensor.device_mesh for _, tensor in items if is_sharded(tensor)]
    is_first = not any(any(mesh.get_coordinate() or [1]) for mesh in meshes)
    shards: dict[str, Any] = {}
    for name, tensor in items:
        if not is_sharded(tensor):
            shards |= {name: tensor} if is_first else {}
            continue
        with naming(name):
            region = region_of(tensor)
        if _is_first_replica(tensor, meshes) and local(tensor).numel():
            axes = zip(region, tensor.shape, strict=True)
            place = ",".join(f"{cut.start}:{cut.stop}/{length}" for cut, length in axes)
            shards[f"{name}[{place}]" if place else name] = local(tensor).detach()
    return shards


def shards_in(tensors: Mapping[str, Any], full_copy: Data) -> dict[str, Any]:
    """Finds one rank's shards in a whole model, so that its patches can be applied there.

    Args:
        tensors: The whole model, as a dict of NumPy arrays or torch tensors.
        full_copy: A packet with no base, made from that rank's `own_shards`.

    Returns:
        Views of `tensors`, for `apply` and `fingerprint`. Keep them for that rank's later patches.

    Raises:
        WrongBase: The model lacks one of the packet's tensors, or has it in another shape.

    Examples:
        >>> import numpy as np, shoestring
        >>> whole = {"w": np.zeros(4)}
        >>> full_copy = shoestring.pack({"w[2:4/4]": np.ones(2)})  # as from the second of two ranks
        >>> shoestring.apply(full_copy, shoestring.shards_in(whole, full_copy))
        ['w[2:4/4]']
        >>> whole
        {'w': array([0., 0., 1., 1.])}
    """
    whole, info = dict(_items_of(tensors)), inspect(full_copy)
    if info.base_fingerprint:
        raise Error("a patch does not name its tensors; give a full copy, as from catch_up(None)")
    return {entry.name or "": view_in(whole, entry.name or "") for entry in info.entries}


def region_of(tensor: Any) -> tuple[slice, ...]:
    """Gives the part of a DTensor that this rank holds."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported("holds partial sums; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        return tuple(slice(0, 0) for _ in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()  # as torch.distributed.checkpoint asks
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def _items_of(tensors: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(tensors, Mapping):
        raise Error(f"tensors must be a state dict, not {type(tensors).__name__}")
    return list(named_items(tensors, "tensors"))


def _is_first_replica(tensor: Any, meshes: list[Any]) -> bool:
    """A tensor is also replicated along any dimension of the other meshes that its own lacks."""
    own = tensor.device_mesh
    if own.get_coordinate() is None:
        return False
    cut = {
        own.get_group(dim)
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate()
    }
    groups = {
        group for mesh in {*meshes} if mesh.get_coordinate() for group in mesh.get_all_groups()
    }
    return not any(group.rank() for group in groups - cut)


def whole_name(name: str) -> str:
    """Gives the name of the tensor that a shard is of. Any other name passes."""
    found = _SHARD.fullmatch(name)
    return found[1] if found else name


def view_in(whole: Mapping[str, Any], name: str) -> Any:
    """Gives the tensor or the shard of this name, and raises `WrongBase` if there is none."""
    if name in whole:
        return whole[name]
    found = _SHARD.fullmatch(name)
    if not found or found[1] not in whole:
        raise WrongBase(f"the model has no tensor for {name!r}")
    tensor = whole[found[1]]
    if is_sharded(tensor):
        raise Unsupported(f"tensor {found[1]!r} is sharded here too; give a whole model")
    axes = [[*map(int, re.split("[:/]", axis))] for axis in found[2].split(",")]
    if (shape := tuple(getattr(tensor, "shape", ()))) != tuple(length for *_, length in axes):
        raise WrongBase(f"the shard {name!r} is not of a tensor of shape {shape}")
    return tensor[tuple(slice(start, stop) for start, stop, _ in axes)]
