"""Notices when a model takes a tensor's `.data` or its NumPy array.

torch does not count writes through either in the tensor's version, so they are easy to miss.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shoestring.torch._memory.state.bytecode import names_in
from shoestring.torch._memory.state.variables import is_framework

_NAMES = {"data", "numpy"}
_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__
_NUMPY = torch.Tensor.numpy, torch.Tensor.__array__

# Is given the tensor, and whether NumPy is about to get its memory.
Listener = Callable[[torch.Tensor, bool], None]


def intercept_data_access(listener: Listener, is_needed: bool) -> AbstractContextManager[Any]:
    """Gives a context that tells the listener of each such access.

    The context slows each of torch's functions a little, so it does nothing unless `is_needed`.
    """
    return _Mode(listener) if is_needed else nullcontext()


def may_access_data(model: nn.Module) -> bool:
    """Whether the code of the model's forward passes or hooks mentions `.data` or `.numpy`."""
    for module in model.modules():
        hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
        held = [*vars(module).values(), *(hook for table in hooks for hook in table.values())]
        starts = [value.__func__ if isinstance(value, MethodType) else value for value in held]
        starts.append(inspect.getattr_static(type(module), "forward", None))
        owner: Any = type(module)
        if any(_mentions(s, owner) for s in starts if isinstance(s, FunctionType)):
            return True
    return False


class _Mode(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(
        self, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _DATA or function in _NUMPY:
            self._listener(args[0] if args[0]._base is None else args[0]._base, function in _NUMPY)
        return function(*args, **(kwargs or {}))


@lru_cache(1024)
def _mentions(start: FunctionType, owner: type) -> bool:
    """Whether the function mentions either, or a method or a global function that it names does."""
    seen, waiting = set(), [start]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function in seen or is_framework(function):
            continue
        seen.add(function)
        used, names = names_in(function.__code__)
        if (names - used) & _NAMES:
            return True
        named = [function.__globals__.get(name) for name in used]
        named += [vars(base).get(name) for base in owner.__mro__ for name in names]
        waiting += (inner for value in named for inner in _functions_of(value))
    return False


def _functions_of(value: Any) -> Iterable[FunctionType]:
    is_operation = isinstance(value, type) and issubclass(value, torch.autograd.Function)
    members = vars(value).values() if is_operation else [value]
    members = [m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in members]
    return (member for member in members if isinstance(member, FunctionType))
