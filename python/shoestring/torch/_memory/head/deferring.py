"""Finds a model's output head, and has it give deferred logits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shoestring.torch._memory.head.logits import HeadCall
from shoestring.torch._memory.saved_tensors import is_checkpointed


def find_head(model: nn.Module) -> nn.Linear | None:
    """Gives the model's last linear layer, if that widens its input and does nothing else."""
    named = getattr(model, "get_output_embeddings", lambda: None)()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = named if named is not None else next(reversed(layers), None)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return None
    hooks = head._forward_hooks, head._forward_pre_hooks, head._backward_hooks
    is_plain = "forward" not in vars(head) and "weight" in head._parameters and not any(hooks)
    return head if is_plain and head.out_features >= 2 * head.in_features else None


@contextmanager
def deferring(head: nn.Linear | None) -> Iterator[list[int]]:
    """Gives a list. Afterwards it has the bytes of each call's logits that a loss did without."""
    spared: list[int] = []
    if head is None:
        yield spared
        return
    calls: list[HeadCall] = []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        is_plain = type(hidden) is torch.Tensor and type(head.weight) in (
            nn.Parameter,
            torch.Tensor,
        )
        is_training = torch.is_grad_enabled() and not is_checkpointed()
        if not (is_plain and is_training and hidden.ndim > 1 and not hidden.is_nested):
            return nn.Linear.forward(head, hidden)
        calls.append(HeadCall(head, hidden))
        return calls[-1].defer()

    vars(head)["forward"] = forward
    try:
        yield spared
    finally:
        del vars(head)["forward"]
        spared += (
            call.inputs[0][..., 0].numel() * head.out_features * call.dtype.itemsize
            for call in calls
            if call.has_chunked and call.whole is None
        )
        while calls:
            calls.pop().has_returned = True
