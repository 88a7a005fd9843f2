"""Following tensors from stage to stage without keeping them alive."""

import dataclasses
import enum
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from shoestring.torch._memory.objects import own_attributes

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
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def leaves_within(tree: Any, depth: int = 3) -> list[Any]:
    """Looks through dataclasses and other objects as well, and gives those too."""
    found = []
    for leaf in pytree.tree_leaves(tree):
        found.append(leaf)
        if depth > 0 and not callable(leaf) and not isinstance(leaf, torch.Tensor | enum.Enum):
            is_record = dataclasses.is_dataclass(leaf)
            names = leaf.__dataclass_fields__ if is_record else getattr(leaf, "__dict__", ())
            if names:
                found += leaves_within([getattr(leaf, name, None) for name in names], depth - 1)
    return found


def tensors_within(tree: Any) -> list[torch.Tensor]:
    """Gives the tensors among `leaves_within`."""
    return [leaf for leaf in leaves_within(tree) if isinstance(leaf, torch.Tensor)]


def nbytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """Counts their values, whatever their layout."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def memory_of(tensor: torch.Tensor) -> int:
    """Gives a number that all views of its memory share, for as long as that is alive."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def storages_of(tensors: Iterable[torch.Tensor]) -> Storages:
    """Gives the memory behind the tensors, each block once, with its bytes."""
    storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def layout_of(tensor: torch.Tensor) -> int:
    """Gives a hash of its shape and type. Thousands of tuples would wake Python's collector."""
    return hash((tensor.numel() if tensor.is_nested else tensor.shape, tensor.dtype))


def version_of(tensor: torch.Tensor) -> int:
    """Counts the changes made in place, where torch keeps count."""
    return 0 if tensor.is_inference() else tensor._version


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values fill their memory, in any order of axes."""
    return bool(tensor.is_contiguous() or _has_no_gaps(tensor.shape, tensor.stride()))


@lru_cache(1024)
def _has_no_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, it keeps gaps and overlaps, by which kernels choose their paths."""
    values = tensor.detach()
    if values.layout != torch.strided or values.is_nested or is_dense(values):
        return values.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(values.shape, values.stride(), strict=True))
    return values.as_strided((span,), (1,)).clone().as_strided(values.shape, values.stride())


def detached(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Gives the same memory with no history. Unlike a leaf, it may be changed in place."""
    if not requires_grad:
        return tensor.detach()
    return _Orphan.apply(torch.empty(0, requires_grad=True), [tensor])


def like(tensor: torch.Tensor, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Gives a leaf with these values and the tensor's attributes."""
    if isinstance(tensor, torch.nn.Parameter):
        made = torch.nn.Parameter(values, requires_grad)
    else:
        made = values.detach().requires_grad_() if requires_grad else values
    if attributes := vars(tensor):
        vars(made).update(attributes | vars(made))
    return made


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Gives it and its descendants, several times as fast as `modules`, which builds names."""
    found, seen = [module], {id(module), id(None)}
    for outer in found:  # The list grows.
        for inner in outer._modules.values():
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def weights_of(modules: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Gives their own parameters. One that they share comes more than once."""
    return [held for own in modules for held in own._parameters.values() if held is not None]


def weights_in(module: torch.nn.Module) -> list[Place]:
    """Gives the places of its parameters, and of its descendants'."""
    owners = (inner._parameters for inner in modules_in(module))
    return [(owner, name) for owner in owners for name, held in owner.items() if held is not None]


def state_in(module: torch.nn.Module) -> list[Place]:
    """Gives the places of its buffers, and of the tensors with no gradient among its attributes."""
    places: list[Place] = []
    for inner in modules_in(module):
        own = vars(inner)
        buffers = own["_buffers"]
        places += [(buffers, name) for name, held in buffers.items() if held is not None]
        for name in own_attributes(own):
            if isinstance(own[name], torch.Tensor) and not own[name].requires_grad:
                places.append((own, name))
    return places


class _Orphan(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        """The list hides the tensor from autograd."""
        return hidden[0].detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> tuple[None, None]:
        """Drops the gradient."""
        return None, None
