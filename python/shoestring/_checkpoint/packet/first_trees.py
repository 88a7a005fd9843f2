"""The nesting of a torch file, as the first manifest has it. docs/format.md describes the nodes."""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from typing import Any

from shoestring._checkpoint.files.regions import Array
from shoestring._views import to_torch

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TENSORS = ("tensor", "parameter", "same")


def rebuild(tree: Any, arrays: dict[str, Array]) -> Any:
    """Gives what `torch.save` was given. A tree that makes no sense may raise any error."""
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
            is_tied = array.tobytes() == arrays[names[argument]].tobytes()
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
