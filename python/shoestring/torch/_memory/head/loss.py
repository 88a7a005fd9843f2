"""A linear layer and a cross-entropy, a few rows at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from shoestring.torch._memory.saved_tensors import Saved, intercept_saves

_MOST_CHUNKS = 16

Gradients = list[torch.Tensor | None]  # of the hidden rows, the weight and the bias


class Recipe(NamedTuple):
    """How the loss follows from the layer's inputs.

    Attributes:
        chunk_rows: The rows that a chunk should have at least.
        dtype: That in which the layer computes.
        rows: The row of the input that each target is for.
        loss_of: Takes some rows' logits and their targets, and gives each one's loss.
        has_targets: Whether any target is not ignored.
        is_summed: Whether the result is the sum of those losses.
    """

    chunk_rows: int
    dtype: torch.dtype
    rows: torch.Tensor
    loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    has_targets: torch.Tensor
    is_summed: bool


class ChunkedLoss(torch.autograd.Function):
    """A sum's gradients are found along with it, so that no logits are computed twice."""

    @staticmethod
    def forward(context: Any, recipe: Recipe, targets: torch.Tensor, *inputs: Any) -> torch.Tensor:
        """Takes the hidden rows, the weight and the bias or None."""
        context.save_for_backward(targets, *inputs)
        # In float16, gradients underflow unless they have the loss scale, which comes later.
        is_early = recipe.is_summed and recipe.dtype != torch.float16
        needs = context.needs_input_grad[2:] if is_early else [False] * 3
        losses, gradients = _run(recipe, targets, inputs, needs, None)
        context.recipe, context.gradients = recipe, gradients if is_early else None
        return (
            losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
            if recipe.is_summed
            else losses
        )

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        """Uses up the early gradients, or else runs the chunks again."""
        gradients, context.gradients = context.gradients, None
        (targets, *inputs), recipe = context.saved_tensors, context.recipe
        needs = context.needs_input_grad[2:]
        if torch.is_grad_enabled():  # The gradients are to have a graph.
            gradients = _differentiate_whole(recipe, targets, inputs, needs, upstream)
        elif gradients is None:
            gradients = _run(recipe, targets, inputs, needs, upstream.expand(len(targets)))[1]
        else:
            upstream = upstream.where(recipe.has_targets, 0)  # A mean of none has divided by zero.
            gradients = [None if each is None else each.mul_(upstream) for each in gradients]
        return None, None, *gradients


def _run(
    recipe: Recipe,
    targets: torch.Tensor,
    inputs: Sequence[Any],
    needs: Sequence[bool],
    upstream: torch.Tensor | None,
) -> tuple[torch.Tensor, Gradients]:
    """Gives each row's loss, and the gradients that are needed. `upstream` weighs the rows."""
    hidden = inputs[0]
    weight, bias = (None if each is None else each.detach().to(recipe.dtype) for each in inputs[1:])
    sums = [torch.zeros_like(x) if need else None for x, need in zip(inputs, needs, strict=True)]
    losses, size = [], max(-(-len(targets) // _MOST_CHUNKS), recipe.chunk_rows)
    with torch.autocast(hidden.device.type, enabled=False), intercept_saves(Saved):
        for first in range(0, len(targets), size):
            part = slice(first, first + size)
            taken = hidden.detach()[recipe.rows[part]].to(recipe.dtype)
            logits = functional.linear(taken, weight, bias).requires_grad_(any(needs))
            with torch.enable_grad():
                loss = recipe.loss_of(logits, targets[part])
            losses.append(loss.detach())
            if not any(needs):
                continue
            weights = torch.ones_like(loss) if upstream is None else upstream[part].to(loss.dtype)
            (slope,) = torch.autograd.grad(loss, logits, weights)
            del logits
            if sums[0] is not None:
                sums[0].index_add_(0, recipe.rows[part], (slope @ weight).to(hidden.dtype))
            if sums[1] is not None and sums[1].dtype == slope.dtype:
                sums[1].addmm_(slope.T, taken)
            elif sums[1] is not None:
                sums[1].add_(slope.T @ taken)
            if sums[2] is not None:
                sums[2].add_(slope.sum(0))
            del slope
    return torch.cat(losses), sums


def _differentiate_whole(
    recipe: Recipe,
    targets: torch.Tensor,
    inputs: Sequence[Any],
    needs: Sequence[bool],
    upstream: torch.Tensor,
) -> Gradients:
    # Views, or a tied weight's gradient would also take in its part in the hidden rows.
    inputs = [None if each is None else each.view_as(each) for each in inputs]
    hidden, weight, bias = (None if each is None else each.to(recipe.dtype) for each in inputs)
    losses = recipe.loss_of(functional.linear(hidden, weight, bias)[recipe.rows], targets)
    wanted = [each for each, need in zip(inputs, needs, strict=True) if need]
    weights = upstream.to(losses.dtype).expand_as(losses)
    found = iter(torch.autograd.grad(losses, wanted, weights, create_graph=True))
    return [next(found) if need else None for need in needs]
