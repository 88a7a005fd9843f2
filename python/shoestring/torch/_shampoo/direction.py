"""One step for a stack of blocks of one shape. The first axis of every tensor is the block."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from shoestring.torch._shampoo.products import add_gram, product
from shoestring.torch._shampoo.roots import refresh
from shoestring.torch._shampoo.settings import Settings

State: TypeAlias = dict[str, torch.Tensor]


def fresh_state(stack: torch.Tensor, sides: Iterable[int]) -> State:
    """Gives the matrices for blocks like these. Bases are inverse roots in Shampoo."""
    state = {}
    for axis in sides:
        length = stack.shape[axis + 1]
        state[f"factor{axis}"] = stack.new_zeros(len(stack), length, length)
        state[f"basis{axis}"] = basis = stack.new_zeros(len(stack), length, length)
        basis.diagonal(dim1=1, dim2=2).fill_(1)
    return state


def update_for(
    gradient: torch.Tensor,
    weights: Callable[[], torch.Tensor],
    state: State,
    settings: Settings,
    step: int,
) -> torch.Tensor:
    """Advances the state, and gives what to add to the weights. It may overwrite `gradient`."""
    if settings.weight_decay and settings.decay == "l2":
        gradient.add_(weights(), alpha=settings.weight_decay)
    filtered = _filtered(gradient, state, settings, step)
    direction = _preconditioned(gradient, filtered, state, settings, step)
    if settings.grafting is not None:
        graft = _graft(gradient, filtered, state, settings, step)
        if step < settings.start or not _bases_of(state):
            direction = graft.clone()
        else:
            direction.mul_(_norms(graft) / (_norms(direction) + 1e-16))
    if settings.weight_decay and settings.decay == "decoupled":
        direction.add_(weights(), alpha=settings.weight_decay)
    if settings.momentum:
        direction.mul_(1 - settings.dampening)
        momentum = state["momentum"].mul_(settings.momentum).add_(direction)
        if not settings.nesterov:
            return momentum * -settings.lr
        direction.add_(momentum, alpha=settings.momentum)
    return direction.mul_(-settings.lr)


def _filtered(gradient: torch.Tensor, state: State, settings: Settings, step: int) -> torch.Tensor:
    beta1, beta3 = settings.beta1, settings.beta3
    if beta1 == 0:
        return gradient
    correction = 1 - beta3 * beta1 ** (step - 1) if settings.bias_correction else 1
    filtered = state["mean"] * (beta3 / correction)
    state["mean"].mul_(beta1).add_(gradient, alpha=1 - beta1)
    return filtered.add_(gradient, alpha=(1 - beta3) / correction)


def _preconditioned(
    gradient: torch.Tensor, filtered: torch.Tensor, state: State, settings: Settings, step: int
) -> torch.Tensor:
    beta2, bases = settings.beta2, _bases_of(state)
    weight = 1 - beta2 if beta2 < 1 else 1
    correction = 1 - beta2**step if settings.bias_correction and beta2 < 1 else 1
    is_due = step == settings.start or (step > settings.start and step % settings.frequency == 0)
    for axis, basis in bases.items():
        rows = gradient.movedim(axis + 1, 1).reshape(len(gradient), basis.shape[1], -1)
        factors = state[f"factor{axis}"]
        add_gram(factors, rows, beta2, weight)
        if is_due:
            corrected = factors / correction
            corrected.diagonal(dim1=1, dim2=2).add_(settings.eps)
            refresh(corrected, basis, len(bases), settings)
    if settings.method == "shampoo" and not bases and settings.grafting is None:
        # A vector's one factor would have given a step of about this length.
        return filtered / (_norms(filtered) + settings.eps)
    if settings.method == "shampoo":
        return _along_axes(filtered, bases)

    square = state["rotated_square"].mul_(beta2)
    square.add_(_along_axes(gradient, bases).square_(), alpha=weight)
    rotated = _along_axes(filtered, bases).div_((square / correction).sqrt_().add_(settings.eps))
    return _along_axes(rotated, {axis: basis.mT for axis, basis in bases.items()})


def _graft(
    gradient: torch.Tensor, filtered: torch.Tensor, state: State, settings: Settings, step: int
) -> torch.Tensor:
    if settings.grafting == "sgd":
        return filtered
    square, beta = state["graft_square"], settings.graft_beta2
    if settings.grafting == "adagrad":
        square.add_(gradient.square())
    else:
        square.mul_(beta).add_(gradient.square(), alpha=1 - beta)
    correction = 1 - beta**step if settings.grafting == "adam" else 1
    scale = (square / correction).sqrt_().add_(settings.graft_eps)
    return torch.div(filtered, scale, out=scale)


def _bases_of(state: State) -> dict[int, torch.Tensor]:
    names = sorted((int(name[5:]), name) for name in state if name.startswith("basis"))
    return {axis: state[name] for axis, name in names}


def _along_axes(stack: torch.Tensor, matrices: dict[int, torch.Tensor]) -> torch.Tensor:
    """Multiplies each side by its matrix's transpose, into a new tensor.

    Each axis in turn is moved to the end, which a product does at no cost.
    """
    if not matrices:
        return stack.clone()
    shape = stack.shape
    for axis, length in enumerate(shape[1:]):
        stack = stack.reshape(len(stack), length, -1).mT
        stack = product(stack, matrices[axis]) if axis in matrices else stack
    return stack.reshape(shape).contiguous()


def _norms(stack: torch.Tensor) -> torch.Tensor:
    return stack.flatten(1).norm(dim=1).view(-1, *[1] * (stack.ndim - 1))
