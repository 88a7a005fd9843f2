"""Following tensors from stage to stage without keeping them alive."""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

# A module's own dict of parameters, buffers or attributes, and a name in it.
Place = tuple[dict[str, Any], str]
Storages = dict[Any, int]  # weak references to blocks of memory, and their bytes

SMALL = 1 << 14  # values. Up to this size, copying a tensor is cheaper than knowing if it changes.


class Outputs:
    """What the last stage has given."""

    def __init__(self, result: Any = None) -> None:
        self._tensors = [(weakref.ref(t), t._version) for t in tensors_in(result)]

    def links(self, leaves: list[Any]) -> dict[int, int]:
        """Gives, for each leaf that is one of these and unchanged, which one."""
        return {
            place: source
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor)
            for source, (tensor, version) in enumerate(self._tensors)
            if leaf._version == version and leaf is tensor()
        }


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Looks through tuples, lists and dicts."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tensors_within(tree: Any, depth: int = 3) -> list[torch.Tensor]:
    """Looks through dataclasses and other objects as well."""
    found = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif depth > 0 and not callable(leaf):
            is_record = dataclasses.is_dataclass(leaf)
            names = leaf.__dataclass_fields__ if is_record else getattr(leaf, "__dict__", ())
            found += tensors_within([getattr(leaf, name, None) for name in names], depth - 1)
    return found


def storages_of(tensors: Iterable[torch.Tensor]) -> Storages:
    """Gives the memory behind the tensors, each block once, with its bytes."""
    storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def version_of(tensor: torch.Tensor) -> int:
    """Counts the changes made in place, where torch keeps count."""
    return 0 if tensor.is_inference() else tensor._version


def detached(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Gives the same memory with no history. Unlike a leaf, it may be changed in place."""
    if not requires_grad:
        return tensor.detach()
    return _Orphan.apply(torch.empty(0, requires_grad=True), [tensor])


@contextmanager
def swapped(pairs: Iterable[tuple[Place, torch.Tensor]]) -> Iterator[None]:
    """Puts stand-ins in the places of parameters or buffers."""
    originals = []
    try:
        for (owner, name), tensor in pairs:
            originals.append((owner, name, owner[name]))
            owner[name] = tensor
        yield
    finally:
        for owner, name, original in reversed(originals):
            owner[name] = original


def places_in(module: torch.nn.Module, kind: str) -> list[Place]:
    """Gives those of its "_parameters" or "_buffers", and of its descendants'."""
    owners = (getattr(inner, kind) for inner in module.modules())
    return [(owner, name) for owner in owners for name, held in owner.items() if held is not None]


def state_in(module: torch.nn.Module) -> list[Place]:
    """Gives those of its buffers, and of the tensors with no gradient among its attributes."""
    return places_in(module, "_buffers") + [
        (vars(inner), name)
        for inner in module.modules()
        for name, held in vars(inner).items()
        if isinstance(held, torch.Tensor) and not held.requires_grad
    ]


def self_changing_weights(module: torch.nn.Module) -> list[Place]:
    """Gives those of embeddings with `max_norm`, which a forward pass scales in place."""
    owners = (inner for inner in module.modules() if getattr(inner, "max_norm", None) is not None)
    return [place for owner in owners for place in places_in(owner, "_parameters")]


class _Orphan(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        """The list hides the tensor from autograd."""
        return hidden[0].detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> tuple[None, None]:
        """Drops the gradient."""
        return None, None
