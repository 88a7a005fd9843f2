"""Finds, measures and copies tensors, and follows them without keeping them alive."""

import dataclasses
import enum
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

Storages = dict[Any, int]  # weak references to blocks of memory, and their bytes

# Up to this size, copying a tensor is cheaper than finding out whether it changes.
SMALL_TENSOR_VALUES = 1 << 14


class LastOutputs:
    """Weak references to the outputs of the last call."""

    def __init__(self, result: Any = None) -> None:
        self._tensors = [(weakref.ref(t), t._version) for t in tensors_in(result)]

    def links(self, leaves: list[Any]) -> dict[int, int]:
        """Finds the leaves that are unchanged outputs, and gives each one's index by its place."""
        return {
            place: source
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor)
            for source, (tensor, version) in enumerate(self._tensors)
            if leaf._version == version and leaf is tensor()
        }


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Gives the tensors in a value, looking through tuples, lists and dicts."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def leaves_within(tree: Any, depth: int = 3) -> list[Any]:
    """Gives the leaves of a value, and those in the attributes of its dataclasses and objects."""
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
    """Gives the bytes of the tensors' values, whether or not they share memory."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def memory_of(tensor: torch.Tensor) -> int:
    """Gives a number that all views of the tensor's memory share, while that memory is alive."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def storages_of(tensors: Iterable[torch.Tensor]) -> Storages:
    """Gives the memory behind the tensors, each block once, with its bytes."""
    storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def layout_of(tensor: torch.Tensor) -> int:
    """Gives a hash of the shape and dtype. Thousands of tuples would wake Python's collector."""
    return hash((tensor.numel() if tensor.is_nested else tensor.shape, tensor.dtype))


def version_of(tensor: torch.Tensor) -> int:
    """Gives how often the tensor was changed in place, or 0 if torch does not count that."""
    return 0 if tensor.is_inference() else tensor._version


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values fill their memory, in any order of axes."""
    return bool(tensor.is_contiguous() or _has_no_gaps(tensor.shape, tensor.stride()))


@lru_cache(1024)
def _has_no_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor with its strides, by which kernels choose their paths. `clone` may not."""
    values = tensor.detach()
    if values.layout != torch.strided or values.is_nested or is_dense(values):
        return values.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(values.shape, values.stride(), strict=True))
    return values.as_strided((span,), (1,)).clone().as_strided(values.shape, values.stride())


def cut_history(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Gives the same memory with no history. Unlike a leaf, the result may be changed in place."""
    if not requires_grad:
        return tensor.detach()
    return _CutHistory.apply(torch.empty(0, requires_grad=True), [tensor])


def leaf_like(tensor: torch.Tensor, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Gives a leaf tensor with these values, and with the attributes of `tensor`."""
    if isinstance(tensor, torch.nn.Parameter):
        made = torch.nn.Parameter(values, requires_grad)
    else:
        made = values.detach().requires_grad_() if requires_grad else values
    if attributes := vars(tensor):
        vars(made).update(attributes | vars(made))
    return made


class _CutHistory(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        """Gives the tensor in `hidden`. The list hides it from autograd."""
        return hidden[0].detach()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> tuple[None, None]:
        """Drops the gradient."""
        return None, None
