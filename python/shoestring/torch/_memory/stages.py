"""Finding a model's stages, and standing between them and their callers."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Error


class Call(NamedTuple):
    """A stage's forward pass that is about to run, with its arguments flat."""

    module: nn.Module
    forward: Callable[..., Any]
    leaves: list[Any]
    structure: Any

    @property
    def input_values(self) -> int:
        """Of all its tensors."""
        return sum(leaf.numel() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def run(self, leaves: Sequence[Any]) -> Any:
        """Runs it on these leaves."""
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.forward(*args, **kwargs)


# Is given a call and a way to run it just as it came, and gives its result.
Handler = Callable[[Call, Callable[[], Any]], Any]


def blocks_in(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Gives the model's repeated blocks, and the modules that stand beside them."""
    blocks: list[nn.Module] = []
    others: list[nn.Module] = []

    def visit(module: nn.Module, is_listed: bool) -> None:
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward
        # A block may hold lists of its own, but is then more than a shell around one.
        is_shell = len(children) == 1 and _is_repetitive(children[0])
        if is_list or is_shell or (not is_listed and _holds_a_list(module)):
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
    """Passes each call of a stage to `handle`, unless another stage makes it."""
    is_inside = False

    def intercept(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        is_inside = True
        try:
            call = Call(module, forward, *pytree.tree_flatten((args, kwargs)))
            return handle(call, lambda: forward(*args, **kwargs))
        finally:
            is_inside = False

    with ExitStack() as stack:
        for module in dict.fromkeys(stages):
            if "forward" in vars(module):
                stack.callback(setattr, module, "forward", module.forward)
            else:
                stack.callback(delattr, module, "forward")
            module.forward = functools.partial(intercept, module, module.forward)
        yield


def _is_repetitive(module: nn.Module) -> bool:
    kinds = {type(child) for child in module.children()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_list and len(kinds) == 1 and any(True for _ in module[0].children())


def _holds_a_list(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in module.modules())
