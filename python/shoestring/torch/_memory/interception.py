"""Passes each call of a stage to a handler, which decides how to run it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring.torch._memory.saved_tensors import is_checkpointed


class Call(NamedTuple):
    """A call of a stage that is about to run. `leaves` and `structure` are its flat arguments."""

    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    structure: Any

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        """The tensors among the leaves, by place."""
        return {p: leaf for p, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}

    def run(self) -> Any:
        """Runs the stage's own `forward` on the arguments."""
        return self.forward(*self.args, **self.kwargs)


Handler = Callable[[Call], Any]  # It runs the call, and gives its result.


@contextmanager
def intercept_calls(stages: Iterable[nn.Module], handle: Handler) -> Iterator[None]:
    """Passes each call of a stage to `handle`, while the context is open.

    A call from inside another stage, or inside `torch.utils.checkpoint`, runs as usual.
    """
    handlers = [handle]
    with ExitStack() as stack:
        stack.callback(handlers.clear)
        for module in dict.fromkeys(stages):
            if "forward" in vars(module):
                stack.callback(vars(module).__setitem__, "forward", module.forward)
            else:
                stack.callback(vars(module).pop, "forward")
            vars(module)["forward"] = _Interceptor(module, handlers)
        yield


class _Interceptor:
    """Replaces a stage's `forward`.

    All interceptors share the list `handlers`. It is empty while the handler runs, so that nested
    calls pass through, and after the context has closed.
    """

    def __init__(self, module: nn.Module, handlers: list[Handler]) -> None:
        self._module, self._handlers, self.__wrapped__ = module, handlers, module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._handlers or not torch.is_grad_enabled() or is_checkpointed():
            return self.__wrapped__(*args, **kwargs)
        handle = self._handlers.pop()
        try:
            flat = pytree.tree_flatten((args, kwargs))
            return handle(Call(self._module, self.__wrapped__, args, kwargs, *flat))
        finally:
            self._handlers.append(handle)
