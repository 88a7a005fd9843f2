"""Lets a model that FSDP2 has sharded be measured on one rank, with no collective."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shoestring import Unsupported
from shoestring._views import is_sharded
from shoestring.torch._memory.stages import describe_stage


def is_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return hasattr(module, "_get_fsdp_state")


def check_stages(model: nn.Module, stages: Iterable[nn.Module]) -> None:
    """Raises if recomputing a stage would have FSDP gather weights inside it."""
    for stage in stages:
        if any(is_fsdp(inner) for inner in stage.modules() if inner is not stage):
            raise Unsupported(
                f"{describe_stage(model, stage)} holds modules that are sharded apart; shard it "
                "whole, or name those modules with stages=[...]"
            )


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Meanwhile FSDP does nothing, and the sharded weights are whole ones with made-up values.

    Those of one shape share their memory, so they take about as much as one block does.
    """
    make_up = cache(_make_up)
    stand_ins: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    with ExitStack() as stack:
        for owner in filter(is_fsdp, model.modules()):
            state = owner._get_fsdp_state()
            for table, hook in (
                (owner._forward_pre_hooks, partial(_pass_inputs, state._cast_forward_inputs)),
                (owner._forward_hooks, partial(_pass_output, state._cast_output_dtype)),
            ):
                for key, own in table.items():
                    if getattr(own, "__self__", None) is state:
                        stack.callback(table.__setitem__, key, own)
                        table[key] = hook
            for held in _parameters_of(owner):
                for name, weight in held.items():
                    if weight is not None and is_sharded(weight):
                        dtype = state._mp_policy.param_dtype or weight.dtype
                        made = nn.Parameter(
                            make_up(weight.shape, dtype, weight.device), weight.requires_grad
                        )
                        stack.callback(held.__setitem__, name, weight)
                        held[name] = stand_ins.setdefault(id(weight), made)
        yield


def _parameters_of(owner: nn.Module) -> Iterator[dict[str, Any]]:
    """Gives the tables of the parameters that are in this module's own group."""
    yield owner._parameters
    for child in owner.children():
        if not is_fsdp(child):
            yield from _parameters_of(child)


def _make_up(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    values = torch.empty(shape, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(0)
    return values.normal_(0, 0.02, generator=generator) if len(shape) > 1 else values.fill_(1)


def _pass_inputs(cast: Callable[..., Any], _: nn.Module, args: Any, kwargs: Any) -> Any:
    """Gives views, as FSDP does. So no stage's input is the output of the one before."""
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.view_as(x) if x.requires_grad else x, cast(args, kwargs)
    )


def _pass_output(cast: Callable[[Any], Any], _: nn.Module, __: Any, output: Any) -> Any:
    return cast(output)
