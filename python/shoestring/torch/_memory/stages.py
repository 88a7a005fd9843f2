"""Finding a model's stages, and standing between them and their callers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Error
from shoestring.torch._memory.saving import is_checkpointed


class Call(NamedTuple):
    """A stage's forward pass that is about to run, with its arguments also flat."""

    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any]
    structure: Any

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        """Those among its leaves, by place."""
        return {p: leaf for p, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}

    def run(self) -> Any:
        """Runs it just as it came."""
        return self.forward(*self.args, **self.kwargs)


Handler = Callable[[Call], Any]  # It runs the call, and gives its result.


def blocks_in(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Gives the model's repeated blocks, and the modules that stand beside them."""
    blocks: list[nn.Module] = []
    others: list[nn.Module] = []

    def visit(module: nn.Module, is_listed: bool) -> None:
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList) or _runs_in_order(module)
        # A block may hold lists of its own, but is then more than a shell around one.
        is_shell = len(children) == 1 and _is_repetitive(children[0])
        if isinstance(module, torch.jit.ScriptModule):  # Its children are not called from Python.
            (blocks if is_listed else others).append(module)
        elif is_list or is_shell or (not is_listed and _holds_a_list(module)):
            for child in children:
                visit(child, is_list)
        else:
            (blocks if is_listed else others).append(module)

    visit(model, False)
    if not blocks:
        raise Error(
            f"found no nn.Sequential or nn.ModuleList in this {type(model).__name__}; "
            "name the modules that run one after another, with stages=[...]"
        )
    return blocks, others


def named_stages(model: nn.Module, stages: Iterable[nn.Module | str]) -> list[nn.Module]:
    """Checks the user's list, which may go by name."""
    if isinstance(stages, str) or not isinstance(stages, Iterable):
        raise Error(f"stages must be a list of modules or of their names, not {stages!r:.60}")
    named, found = dict(model.named_modules(remove_duplicate=False)), []
    for stage in stages:
        module = named.get(stage) if isinstance(stage, str) else stage
        if module is model or not any(module is own for own in named.values()):
            raise Error(f"the stage {stage!r:.60} is not a module inside the model")
        found.append(module)
    return found


@contextmanager
def intercepting(stages: Iterable[nn.Module], handle: Handler) -> Iterator[None]:
    """Passes each call of a stage to `handle`, unless another stage or a checkpoint makes it."""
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


def name_of(model: nn.Module, stage: nn.Module) -> str:
    """For a message."""
    name = next((name for name, module in model.named_modules() if module is stage), "")
    return f"the stage {name!r} ({type(stage).__name__})"


class _Interceptor:
    """Stands as a stage's `forward`. The list is empty while the handler runs, and at the end."""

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


def _runs_in_order(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _is_repetitive(module: nn.Module) -> bool:
    kinds = {type(child) for child in module.children()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_list and len(kinds) == 1 and any(True for _ in module[0].children())


def _holds_a_list(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in module.modules())
