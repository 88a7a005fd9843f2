"""Finds a model's output head, and has it give deferred logits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from shoestring.torch._memory.head.logits import HeadCall
from shoestring.torch._memory.saved_tensors import is_checkpointed

LEAST_ROWS = 32
_BUDGET_SHARE = (
    1 / 32
)  # for a chunk's logits. Each chunk reads the whole weight, so few are quicker.


class Head(NamedTuple):
    """An output layer, and the rows that its chunks have at least."""

    layer: nn.Linear
    chunk_rows: int


def find_head(model: nn.Module, budget: int) -> Head | None:
    """Gives the model's last linear layer, if that widens its input and does nothing else."""
    named = getattr(model, "get_output_embeddings", lambda: None)()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = named if named is not None else next(reversed(layers), None)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return None
    hooks = head._forward_hooks, head._forward_pre_hooks, head._backward_hooks
    is_plain = "forward" not in vars(head) and "weight" in head._parameters and not any(hooks)
    rows = max(int(_BUDGET_SHARE * budget / (4 * max(head.out_features, 1))), LEAST_ROWS)
    return Head(head, rows) if is_plain and head.out_features >= 2 * head.in_features else None


def stages_without(head: Head | None, stages: Iterable[nn.Module]) -> list[nn.Module]:
    """Gives the stages that do not hold the head."""
    return [stage for stage in stages if head is None or head.layer not in stage.modules()]


@contextmanager
def deferring(chunked: Head | None) -> Iterator[list[int]]:
    """Gives a list. Afterwards it has the bytes of each call's logits that a loss did without."""
    spared: list[int] = []
    if chunked is None:
        yield spared
        return
    head, chunk_rows = chunked
    calls: list[HeadCall] = []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        is_plain = type(hidden) is torch.Tensor and type(head.weight) in (
            nn.Parameter,
            torch.Tensor,
        )
        is_training = torch.is_grad_enabled() and not is_checkpointed()
        if not (is_plain and is_training and hidden.ndim > 1 and not hidden.is_nested):
            return nn.Linear.forward(head, hidden)
        calls.append(HeadCall(head, hidden, chunk_rows))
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
