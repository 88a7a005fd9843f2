"""Keeps the results of a call's dear operations, so that only its cheap ones run again."""

from collections import deque
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shoestring.torch._memory.tensors import memory_of, storages_of, tensors_in

_MOST_WIDENING = 4  # A product that widens its input more, as LoRA's second does, is cheap to redo.


class DearResults(TorchDispatchMode):
    """While it is first entered, it keeps results. While it is entered again, it gives them back.

    Args:
        limit: How many dear operations to keep results of. Later ones are never recomputed.

    Attributes:
        given: The number of dear operations that the second run has come to.
    """

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.given = 0
        self._limit, self._is_giving = limit, False
        self._results: deque[tuple[Any, Any]] = deque()  # each after its operation's description

    def finish(self, outputs: Any) -> None:
        """Ends the first run. Its outputs are not kept, as later code may write to them."""
        self._forget(tensors_in(outputs))
        self._is_giving = True

    def sizes(self) -> list[int]:
        """Gives the bytes that each kept result takes."""
        return [sum(storages_of(tensors_in(result)).values()) for _, result in self._results]

    def __torch_dispatch__(
        self, operation: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(operation)
        if kind == "writes" and not self._is_giving:
            self._forget(
                tensors_in((args, kwargs.get("out"))) if "out" in kwargs else tensors_in(args[:1])
            )
        if kind not in ("product", "convolution", "attention") or not _is_dear(
            operation, kind, args, kwargs
        ):
            return operation(*args, **kwargs)
        description = operation, [getattr(argument, "shape", None) for argument in args]
        if self._is_giving:
            self.given += 1
            expected, result = self._results.popleft() if self._results else (None, None)
            return (
                result
                if expected == description and result is not None
                else operation(*args, **kwargs)
            )
        result = operation(*args, **kwargs)
        if len(self._results) < self._limit:
            kept = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self._results.append((description, kept))
        return result

    def _forget(self, tensors: list[torch.Tensor]) -> None:
        memories = set(map(memory_of, tensors))
        for place, (description, result) in enumerate(list(self._results)):
            if not memories.isdisjoint(map(memory_of, tensors_in(result))):
                self._results[place] = description, None


@cache
def _kind_of(operation: Any) -> str:
    if not hasattr(operation, "_schema"):
        return ""
    if operation._schema.is_mutable:
        return "writes"
    name = operation._schema.name.removeprefix("aten::")
    if name.startswith("_scaled_dot_product_") and "backward" not in name:
        return "attention"
    return {"mm": "product", "addmm": "product", "convolution": "convolution"}.get(name, "")


def _is_dear(operation: Any, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors_in(args)):
        return False
    if kind == "product":
        return bool(args[-1].shape[1] <= _MOST_WIDENING * args[-1].shape[0])
    # Skipping a dropout would change what later ones draw.
    names = (argument.name for argument in operation._schema.arguments)
    return not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")
