"""A head's output that is computed only if something other than a cross-entropy reads it."""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from shoestring import Error
from shoestring.torch._memory.head.loss import ChunkedLoss, Recipe
from shoestring.torch._memory.tensors import version_of

_Step = Callable[[torch.Tensor], torch.Tensor]

# By name. The first act on each value alone, and the second only move whole rows or their axis.
_ON_VALUES = {
    *("to", "float", "double", "half", "bfloat16", "contiguous", "clone", "tanh"),
    *("mul", "__mul__", "__rmul__", "div", "__truediv__"),
}
_ON_ROWS = {"view", "reshape", "flatten", "__getitem__", "transpose", "permute", "movedim"}
_DESCRIBING = {
    *("shape", "dtype", "device", "layout", "ndim", "size", "dim", "numel", "element_size"),
    *("is_floating_point", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "__len__"),
    *("_version", "_base", "is_inference", "__hash__"),
}
# These hosts pass a model's result on without reading it. To them it has no graph.
_HOSTS = ("shoestring.", "torch.", "accelerate.")
_OF_THE_GRAPH = {"requires_grad", "grad_fn", "is_leaf"}
_SAMPLES = 4096  # of the head's weight. A fused optimizer's step does not change its version.
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_TOO_LATE = (
    "fit_memory ran the output head in chunks and kept no logits, and the head's weights have "
    "changed or gone since. Read the logits before the optimizer's step"
)


class HeadCall:
    """One call of a linear head, and all the deferred logits that follow from it.

    Attributes:
        whole: The real logits, once anything has needed them.
        has_chunked: Whether a loss has been computed without them.
        has_returned: Whether the model's forward pass has ended.
    """

    def __init__(self, head: nn.Linear, hidden: torch.Tensor, chunk_rows: int) -> None:
        self.chunk_rows = chunk_rows
        self.inputs = hidden, head.weight, head.bias
        self.whole: torch.Tensor | None = None
        self.has_chunked = self.has_returned = False
        self._sample = self._sample_weight()
        self._versions = [version_of(each) for each in self.inputs if each is not None]
        kind = hidden.device.type
        is_cast = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(kind) if is_cast else hidden.dtype
        self._autocast = _autocast_now(kind)
        self._derived: list[weakref.ref[DeferredLogits]] = []

    def defer(self) -> "DeferredLogits":
        """Gives the head's output."""
        hidden, weight, _ = self.inputs
        rows = torch.arange(hidden[..., 0].numel(), device=hidden.device).view(hidden.shape[:-1])
        grid = rows.unsqueeze(-1).expand(*rows.shape, len(weight))
        return self.adopt(DeferredLogits(self, grid, self.dtype, None, lambda whole: whole, []))

    def adopt(self, logits: "DeferredLogits") -> "DeferredLogits":
        """Records deferred logits, in the order in which they are made."""
        self._derived.append(weakref.ref(logits))
        return logits

    def compute(self) -> None:
        """Makes all that follows from the call real at once, before any of it can be written to."""
        if self.whole is not None:
            return
        versions = [version_of(each) for each in self.inputs if each is not None]
        is_there = versions == self._versions and self.inputs[1].untyped_storage().nbytes()
        if not (is_there and self._sample_weight().allclose(self._sample, 0, 0, equal_nan=True)):
            raise Error(_TOO_LATE)
        with torch.inference_mode(False), torch.enable_grad():
            with self._autocast():
                self.whole = functional.linear(*self.inputs)
            for logits in (alive for each in self._derived if (alive := each()) is not None):
                logits.follow(self.whole)

    def _sample_weight(self) -> torch.Tensor:
        weight = self.inputs[1].detach()
        return weight[:: max(weight.numel() // _SAMPLES, 1)].clone()


class DeferredLogits(torch.Tensor):
    """Has a shape and a dtype, and knows which row of the head's input each of its rows is from.

    Args:
        grid: Has its shape, and holds the numbers of those rows. Its classes' stride is 0.
        step: Gives it from its parent's values.
        on_values: The steps so far that change values, and so apply to any rows.
    """

    def __new__(cls, call: HeadCall, grid: torch.Tensor, dtype: torch.dtype, *_: Any) -> Any:
        """Allocates nothing."""
        return torch.Tensor._make_wrapper_subclass(cls, grid.shape, dtype=dtype, device=grid.device)

    def __init__(
        self,
        call: HeadCall,
        grid: torch.Tensor,
        dtype: torch.dtype,
        parent: "DeferredLogits | None",
        step: _Step,
        on_values: list[_Step],
    ) -> None:
        self._call, self._grid, self._parent = call, grid, parent
        self._step, self._on_values = step, on_values
        self._values: Any = None
        self._has_graph: bool = parent is None or (parent._has_graph and torch.is_grad_enabled())

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            name = function.__self__.__name__
        first = args[0] if args else None
        if isinstance(first, cls) and first._call.whole is None:
            is_host = str(sys._getframe(1).f_globals.get("__name__")).startswith(_HOSTS)
            if name in _DESCRIBING or (name in _OF_THE_GRAPH and is_host):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            is_alone = not any(isinstance(x, cls) for x in pytree.tree_leaves((args[1:], kwargs)))
            may_defer = is_alone and (is_host or not first._call.has_returned)
            if may_defer and (found := first._defer(function, name, args[1:], kwargs)) is not None:
                return found
        args, kwargs = pytree.tree_map_only(cls, cls._real, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(cls, cls._real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def follow(self, whole: torch.Tensor) -> None:
        """Takes its values from its parent's, or from the head's if it has none."""
        with torch.set_grad_enabled(self._has_graph):
            self._values = self._step(whole if self._parent is None else self._parent._values)

    def _real(self) -> torch.Tensor:
        self._call.compute()
        return self._values

    def _defer(self, function: Any, name: str, rest: tuple[Any, ...], kwargs: Any) -> Any:
        """Gives the function's result without real logits, or None if that cannot be done."""
        if function is functional.cross_entropy:
            return self._cross_entropy(**_bound(self, rest, kwargs))

        def step(values: torch.Tensor) -> torch.Tensor:
            return function(values, *rest, **kwargs)

        dtype, grid, on_values = self.dtype, self._grid, self._on_values
        has_tensors = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves((rest, kwargs)))
        if name in _ON_VALUES and not has_tensors and not kwargs.get("memory_format"):
            probe = step(torch.zeros(1, dtype=dtype, device=self.device))
            if probe.device != self.device or not probe.is_floating_point():
                return None
            dtype = probe.dtype
            on_values = on_values if name in ("contiguous", "clone") else [*on_values, step]
        elif name not in _ON_ROWS or (grid := self._moved_grid(step, name, rest)) is None:
            return None
        return self._call.adopt(DeferredLogits(self._call, grid, dtype, self, step, on_values))

    def _moved_grid(self, step: _Step, name: str, rest: tuple[Any, ...]) -> Any:
        grid, classes = self._grid, len(self._call.inputs[1])
        is_last = _class_axis(grid, classes) == grid.ndim - 1
        if name in ("view", "reshape", "flatten"):
            shape = step(torch.empty(grid.shape, dtype=self.dtype, device="meta")).shape
            is_plain = is_last and shape[-1:] == (classes,) and torch.dtype not in map(type, rest)
            return grid[..., 0].reshape(*shape[:-1], 1).expand(shape) if is_plain else None
        index = rest[0] if name == "__getitem__" else ()
        if isinstance(index, torch.Tensor):  # It may pick the rows that have a target.
            if not is_last or index.dtype != torch.bool or index.ndim >= grid.ndim:
                return None
            rows = grid[..., :1][index]
            return rows.expand(*rows.shape[:-1], classes)
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice | int) or part is ... for part in parts):
            return None
        moved = step(grid)
        return moved if _class_axis(moved, classes) is not None else None

    def _cross_entropy(self, target: torch.Tensor, reduction: str, **options: Any) -> Any:
        call, grid, weight = self._call, self._grid, options["weight"]
        hidden, classes = call.inputs[0], len(call.inputs[1])
        is_usual = options["size_average"] is None and options["reduce"] is None
        fits = _class_axis(grid, classes) == 1 and target.shape == grid.select(1, 0).shape
        is_wanted = self._has_graph and torch.is_grad_enabled() and target.numel() > 0
        if not (is_usual and fits and is_wanted and reduction in ("mean", "sum", "none")):
            return None
        steps, autocast = self._on_values, _autocast_now(hidden.device.type)

        def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            for step in steps:
                logits = step(logits)
            with autocast():
                return functional.cross_entropy(logits, targets, reduction="none", **options)

        call.has_chunked, targets = True, target.reshape(-1)
        counts = targets != options["ignore_index"]
        recipe = Recipe(
            call.chunk_rows,
            call.dtype,
            grid.select(1, 0).reshape(-1),
            loss_of,
            counts.any(),
            reduction != "none",
        )
        loss = ChunkedLoss.apply(
            recipe, targets, hidden.reshape(-1, hidden.shape[-1]), *call.inputs[1:]
        )
        if reduction == "none":
            return loss.view(target.shape)
        if reduction == "mean":
            loss = loss / (counts if weight is None else weight[targets * counts] * counts).sum()
        is_cast = torch.is_autocast_enabled(hidden.device.type) and self.dtype != torch.float64
        return loss if is_cast else loss.to(self.dtype)


def _bound(logits: torch.Tensor, rest: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    """Gives all of a cross-entropy's arguments but the first, by name."""
    bound = _CROSS_ENTROPY.bind(logits, *rest, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _class_axis(grid: torch.Tensor, classes: int) -> int | None:
    pairs = list(zip(grid.shape, grid.stride(), strict=True))
    return pairs.index((classes, 0)) if (classes, 0) in pairs else None


def _autocast_now(kind: str) -> Callable[[], Any]:
    """Gives a maker of contexts in which autocast is as it is now."""
    is_on = torch.is_autocast_enabled(kind)
    return partial(torch.autocast, kind, torch.get_autocast_dtype(kind), is_on)
