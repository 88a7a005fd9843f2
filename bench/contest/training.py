"""One run of one method on one task."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

import shoestring
from contest import ours, rivals
from contest.method import Method
from contest.tasks import TASKS, Batch

STEPS = 1200

METHODS: dict[str, Callable[..., Method]] = {
    "all-reduce": rivals.AllReduce,
    "PowerSGD": rivals.PowerSgd,
    "DiLoCo": rivals.DiLoCo,
    "DeMo": rivals.DeMo,
    "SparseLoCo": rivals.SparseLoCo,
    "our DiLoCo": ours.DiLoCo,
    "Sync": ours.Sync,
}


class Run(NamedTuple):
    """`ratio` is for Sync alone. Without `ranks`, the task has its usual number."""

    task: str
    method: str
    ratio: float | None
    rate: float
    seed: int = 0
    steps: int = STEPS
    ranks: int | None = None


def train(run: Run) -> dict[str, float]:
    """Gives the held-out `loss`, the `ratio` that the bytes come to, and the method's figures."""
    task = TASKS[run.task]
    ranks, (examples, held_out) = run.ranks or task.ranks, task.examples()
    torch.manual_seed(run.seed)
    model = task.model()
    make = partial(METHODS[run.method], ratio=run.ratio) if run.ratio else METHODS[run.method]
    method = make(model, ranks, run.rate, task.clips)
    draws = [torch.Generator().manual_seed(1000 * run.seed + rank) for rank in range(ranks)]
    prepared = cache(torch.compile if task.compiles else lambda model: model)

    def backward(model: nn.Module, rank: int, factor: float) -> None:
        chosen = torch.randint(len(examples[0]), (task.batch,), generator=draws[rank])
        with torch.autocast("cpu", torch.bfloat16):
            loss = prepared(model)(*(column[chosen] for column in examples))
        (factor * loss).backward()

    try:
        for step in range(run.steps):
            for optimizer in method.optimizers:
                optimizer.param_groups[0]["lr"] = run.rate * share_of_peak(step, run.steps)
            method.step(backward)
        figures = method.finish()
    except shoestring.NonFinite:
        return {"loss": math.inf}
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    loss = loss_of(method.models[0], held_out)
    return figures | {"loss": loss, "ratio": run.steps * nbytes / method.bytes_sent}


def share_of_peak(step: int, steps: int) -> float:
    """Warms up over a tenth of the steps, and decays as a cosine."""
    return min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)


def loss_of(model: Any, examples: Batch) -> float:
    """Gives infinity for a model that has diverged."""
    model.eval()
    batches = zip(*(column.chunk(16) for column in examples), strict=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        loss = sum(float(model(*batch)) for batch in batches) / 16
    return loss if math.isfinite(loss) else math.inf
