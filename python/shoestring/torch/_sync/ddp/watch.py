"""Telling a `GradientFeedback` of backward passes and optimizer steps, without keeping it alive."""

import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import unserializable_hook

from shoestring.torch._sync.ddp.feedback import GradientFeedback

_FEEDBACKS: weakref.WeakSet[GradientFeedback] = weakref.WeakSet()


def watch(feedback: GradientFeedback, parameters: Mapping[str, torch.Tensor]) -> None:
    """The parameters' hooks go when the feedback does."""
    _hook_all_optimizers()
    _FEEDBACKS.add(feedback)
    for name, parameter in parameters.items():
        handle = parameter.register_hook(_before_accumulating(weakref.ref(feedback), name))
        weakref.finalize(feedback, handle.remove)


def _before_accumulating(reference: weakref.ref[GradientFeedback], name: str) -> Any:
    def hook(_gradient: torch.Tensor) -> None:
        if feedback := reference():
            feedback.before_accumulating(name)

    return unserializable_hook(torch.compiler.disable(hook))


@cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_on_step))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A step may change the gradients. But with a closure, they are not there until it ends."""
    if not any(callable(argument) for argument in (*args[1:], *kwargs.values())):
        _on_step(optimizer)


def _on_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for feedback in list(_FEEDBACKS):
        feedback.on_step(optimizer)
