"""A torch checkpoint as named tensors, and a tree in JSON's terms for all around them.

docs/format.md describes the nodes.
"""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoestring import Error
from shoestring._cli.models.mapping import bytes_of
from shoestring._cli.models.model import Array
from shoestring._views import is_torch, to_numpy, to_torch

# Tensors under the first of these keep their own names, so that they meet a plain state dict's.
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "network")

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_TENSORS = ("tensor", "parameter", "same")
_KEYS = (str, int, float, bytes, tuple, type(None))
_LOST = object()


class Foreign:
    """Stands in for an object whose own class must not run. It takes anything and keeps nothing."""

    def __init__(self, *_arguments: object) -> None: ...
    def __setstate__(self, _state: object) -> None: ...


def _find_weights(root: Any) -> Any:
    found = {key: root[key] for key in _WEIGHTS_KEYS if isinstance(root, Mapping) and key in root}
    for value in found.values():
        if isinstance(value, Mapping) and any(map(is_torch, value.values())):
            return value
    pickled = next((key for key, value in found.items() if isinstance(value, Foreign)), None)
    if pickled:
        raise Error(f"{pickled!r} is a pickled object; save the model's state_dict() instead")
    return None


class Flattening:
    """Walks a checkpoint, and gathers its `arrays`, its `tree`, and what is `lost`."""

    def __init__(self, root: Any) -> None:
        self.arrays: dict[str, Array] = {}
        self.lost: list[str] = []
        self._first_views: dict[Any, int] = {}
        self._weights = _find_weights(root)
        self.tree = self._node(root, [])

    def _node(self, value: Any, path: list[str]) -> Any:
        torch = sys.modules["torch"]
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if is_torch(value):
            return self._tensor(value, "/".join(path))
        if kind in _SEQUENCES.values():
            nodes = (self._node(item, [*path, str(i)]) for i, item in enumerate(value))
            return [_TAGS[kind], *(None if node is _LOST else node for node in nodes)]
        if kind in _MAPPINGS.values():
            versions = self._node(getattr(value, "_metadata", None), path)
            return [
                _TAGS[kind],
                versions,
                *self._items(value, [] if value is self._weights else path),
            ]
        if kind is Namespace:
            return ["namespace", None, *self._items(vars(value), path)]
        if kind is torch.Size:
            return ["size", *value]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value).removeprefix("torch.")]
        self.lost.append(f"{'/'.join(path)!r} (a {kind.__name__})")
        return _LOST

    def _items(self, mapping: Mapping[Any, Any], path: list[str]) -> list[Any]:
        items: list[Any] = []
        for key, value in mapping.items():
            if not isinstance(key, _KEYS):
                self.lost.append(
                    f"an item of {'/'.join(path)!r} (its key is a {type(key).__name__})"
                )
                continue
            own_path = [*path, str(key)]
            pair = [self._node(key, own_path), self._node(value, own_path)]
            is_own_name = pair[1] == ["tensor"] and key == next(reversed(self.arrays))
            if _LOST not in pair:
                items.append(None if is_own_name else pair)
        return items

    def _tensor(self, tensor: Any, name: str) -> Any:
        while name in self.arrays:
            name += "'"
        array = to_numpy(name, tensor)
        view = (array.ctypes.data, array.dtype, array.shape, array.strides)
        first = self._first_views.setdefault(view, len(self.arrays))
        is_tied = first != len(self.arrays) and array.size > 0
        self.arrays[name] = array
        if is_tied:
            return ["same", first]
        if isinstance(tensor, sys.modules["torch"].nn.Parameter):
            return ["parameter", tensor.requires_grad]
        return ["tensor", True] if tensor.requires_grad else ["tensor"]


def rebuild(tree: Any, arrays: dict[str, Array]) -> Any:
    """The inverse of `Flattening`. A tree that makes no sense raises any of several errors."""
    torch = sys.modules["torch"]
    names = list(arrays)
    made: list[Any] = []

    def tensor(tag: str, argument: Any = False) -> Any:
        array = arrays[names[len(made)]]
        if tag == "parameter":
            made.append(torch.nn.Parameter(to_torch(array), argument))
        elif tag == "tensor":
            made.append(to_torch(array).requires_grad_(argument))
        else:  # A tie holds only if the packet gave both the same values.
            is_tied = np.array_equal(bytes_of(array), bytes_of(arrays[names[argument]]))
            made.append(made[argument] if is_tied else to_torch(array))
        return made[-1]

    def pair(item: Any) -> tuple[Any, Any]:
        key, value = [names[len(made)], ["tensor"]] if item is None else item
        return build(key), build(value)

    def dict_of(items: list[Any]) -> dict[Any, Any]:
        found = dict(map(pair, items))
        if len(found) != len(items):
            raise ValueError("a key comes twice")
        return found

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *rest = node
        if tag in _TENSORS:
            return tensor(tag, *rest)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(build, rest))
        if tag in _MAPPINGS:
            versions, mapping = build(rest[0]), _MAPPINGS[tag](dict_of(rest[1:]))
            if versions is not None:
                mapping._metadata = versions
            return mapping
        if tag == "namespace":
            return Namespace(**dict_of(rest[1:]))
        if tag == "size":
            return torch.Size(rest)
        if tag == "dtype" and isinstance(dtype := vars(torch).get(rest[0]), torch.dtype):
            return dtype
        return {"bytes": bytes.fromhex, "device": torch.device}[tag](*rest)

    root = build(tree)
    if len(made) != len(names):
        raise ValueError("tensors are left over")
    return root


def beside_tensors(tree: Any) -> list[str]:
    """Names the values in a tree that are not tensors, by the parts at its top."""

    def parts(node: list[Any]) -> list[tuple[Any, Any]]:
        if node[0] in _SEQUENCES:
            return list(enumerate(node[1:]))
        return [item for item in node[2:] if item is not None]

    def holds_more(node: Any) -> bool:
        if isinstance(node, list) and node[0] in (*_SEQUENCES, *_MAPPINGS):
            return any(holds_more(value) for _, value in parts(node))
        return not isinstance(node, list) or node[0] not in _TENSORS

    def name(key: Any, node: Any) -> str:
        is_mixed = isinstance(node, list) and node[0] in (*_SEQUENCES, *_MAPPINGS)
        return f"the plain values in {key!r}" if is_mixed else repr(key)

    return [] if tree is None else [name(*part) for part in parts(tree) if holds_more(part[1])]
