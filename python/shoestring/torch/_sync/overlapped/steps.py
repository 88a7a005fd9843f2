"""Learning of each step of an optimizer, those that a GradScaler skips included."""

from collections.abc import Callable
from typing import Any

import torch

from shoestring import Error, Unsupported

SCALES_ITSELF = "_step_supports_amp_scaling"
_HAS_SYNC = "_has_shoestring_sync"


class StepHooks:
    """Calls `after_step` once for each call of the optimizer's or a GradScaler's `step`.

    After an overflow, a GradScaler does not call the optimizer at all. That rank would fall a step
    behind the others for good, and could then wait for them in one collective while they wait for
    it in another. But a GradScaler always calls an optimizer that says it skips and unscales by
    itself, as the fused ones do. So these hooks say that for any other, and do both for it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, after_step: Callable[[], None]) -> None:
        self._optimizer, self._after_step = optimizer, after_step
        self._is_stepping = False  # A subclass's step may call its parent's, which has hooks too.
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._stands_in = not getattr(optimizer, SCALES_ITSELF, False)
        if self._stands_in:
            setattr(optimizer, SCALES_ITSELF, True)
        setattr(optimizer, _HAS_SYNC, True)
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def remove(self) -> None:
        """Leaves the optimizer as it was."""
        if not self._handles:
            return
        delattr(self._optimizer, _HAS_SYNC)
        if self._stands_in:
            setattr(self._optimizer, SCALES_ITSELF, False)
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Any, *_: object) -> None:
        self._is_stepping = True
        if not self._stands_in or getattr(optimizer, "found_inf", None) is None:
            return
        scale, has_overflowed = optimizer.grad_scale, bool(optimizer.found_inf)
        optimizer.grad_scale = optimizer.found_inf = None
        parameters = [own for group in optimizer.param_groups for own in group["params"]]
        gradients = [(own, own.grad) for own in parameters if own.grad is not None]
        if has_overflowed:  # An optimizer passes over a parameter that has no gradient.
            self._hidden = gradients
            for parameter in parameters:
                parameter.grad = None
        elif scale is not None:
            inverse = scale.double().reciprocal().float()
            for _parameter, gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))

    def _after(self, *_: object) -> None:
        while self._hidden:  # A subclass may go on to use them.
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient.zero_()
        if not self._is_stepping:
            return
        self._is_stepping = False
        try:
            self._after_step()
        except BaseException:  # The scaler does not get to remove these.
            vars(self._optimizer).pop("grad_scale", None)
            vars(self._optimizer).pop("found_inf", None)
            raise


def stepping_optimizer(optimizer: object) -> torch.optim.Optimizer:
    """Looks into a wrapper whose own `step` runs no hooks, such as Accelerate's."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Error(f"expected a torch optimizer, not {type(optimizer).__name__}")
    if getattr(type(optimizer).step, "hooked", False):
        if _HAS_SYNC in vars(optimizer):
            raise Error("this optimizer has a Sync already; call that one's close() first")
        return optimizer
    inner = [own for own in vars(optimizer).values() if isinstance(own, torch.optim.Optimizer)]
    if len(inner) != 1:
        raise Unsupported(
            f"the step of {type(optimizer).__name__} runs no hooks; give the optimizer inside it"
        )
    return stepping_optimizer(inner[0])
