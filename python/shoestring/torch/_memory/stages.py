"""Chooses the modules of a model that serve as stages."""

from collections.abc import Iterable

import torch
from torch import nn

from shoestring import Error


def find_blocks(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Gives the model's repeated blocks, and the modules that stand beside them."""
    blocks: list[nn.Module] = []
    others: list[nn.Module] = []

    def search(module: nn.Module, is_listed: bool) -> None:
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList) or _runs_in_order(module)
        # A block may hold lists of its own, but is then more than a shell around one.
        is_shell = len(children) == 1 and _is_repetitive(children[0])
        if isinstance(module, torch.jit.ScriptModule):  # Its children are not called from Python.
            (blocks if is_listed else others).append(module)
        elif is_list or is_shell or (not is_listed and _holds_a_list(module)):
            for child in children:
                search(child, is_list)
        else:
            (blocks if is_listed else others).append(module)

    search(model, False)
    if not blocks:
        raise Error(
            f"found no nn.Sequential or nn.ModuleList in this {type(model).__name__}; "
            "name the modules that run one after another, with stages=[...]"
        )
    return blocks, others


def resolve_stages(model: nn.Module, stages: Iterable[nn.Module | str]) -> list[nn.Module]:
    """Checks the user's list of stages, and replaces each name in it by its module."""
    if isinstance(stages, str) or not isinstance(stages, Iterable):
        raise Error(f"stages must be a list of modules or of their names, not {stages!r:.60}")
    named, found = dict(model.named_modules(remove_duplicate=False)), []
    for stage in stages:
        module = named.get(stage) if isinstance(stage, str) else stage
        if module is model or not any(module is own for own in named.values()):
            raise Error(f"the stage {stage!r:.60} is not a module inside the model")
        found.append(module)
    return found


def describe_stage(model: nn.Module, stage: nn.Module) -> str:
    """Gives the stage's name and class, for an error's message."""
    name = next((name for name, module in model.named_modules() if module is stage), "")
    return f"the stage {name!r} ({type(stage).__name__})"


def _runs_in_order(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _is_repetitive(module: nn.Module) -> bool:
    kinds = {type(child) for child in module.children()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    return is_list and len(kinds) == 1 and any(True for _ in module[0].children())


def _holds_a_list(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in module.modules())
