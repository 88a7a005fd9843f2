"""Sync's traffic as ranks are added, and its memory and time on a larger model."""

import resource
import time

import torch
import torch.distributed as dist
from torch import nn

import shoestring.torch
from contest.training import Run, train
from processes import loopback_bytes, on_ranks
from tables import print_table

_STEPS = 300
_RATIO = 1000
_SIMULATED = Run("mlp", "Sync", _RATIO, 2e-3, steps=600)


def report() -> None:
    """Prints three tables. Nothing else should use the loopback interface meanwhile."""
    report_sockets()
    report_simulated()
    report_cost()


def report_sockets() -> None:
    """Is for real ranks."""
    rows = (
        [str(ranks), *(f"{on_ranks(ranks, _count_bytes, r):.2f}" for r in (_RATIO, 3285))]
        for ranks in (2, 3, 4, 5, 8)
    )
    print_table(["Ranks", "Socket bytes over the budget, at 1,000×", "At 3,285×"], rows)


def report_simulated() -> None:
    """Is for ranks in one process."""

    def row(ranks: int) -> list[str]:
        run = _SIMULATED._replace(ranks=ranks)
        ours, plain = train(run), train(run._replace(method="all-reduce", ratio=None))
        received = ours["bytes_received"] / run.steps
        return [str(ranks), f"{received:,.0f}", f"{ours['loss']:.3f}", f"{plain['loss']:.3f}"]

    print_table(["Ranks", "Bytes received a step", "Loss", "All-reduce's"], map(row, (2, 8, 64)))


def report_cost() -> None:
    """Is for 100 million float32 values on two ranks."""
    plain_copies, plain_seconds = on_ranks(2, _measure_cost, None)

    def row(ratio: float) -> list[str]:
        copies, seconds = on_ranks(2, _measure_cost, ratio)
        return [f"{ratio:,}×", f"{copies - plain_copies:.2f}", f"{seconds / plain_seconds - 1:.1f}"]

    header = ["Ratio", "Peak memory added, in copies", "CPU time a step, in fused AdamW steps"]
    print_table(header, map(row, (100, 1000, 3285)))


def _layers(width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    torch.manual_seed(1 + dist.get_rank())
    return model


def _count_bytes(ratio: float) -> float:
    model = _layers(400, 3)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    sync = shoestring.torch.Sync(model, optimizer, ratio=ratio)
    dist.barrier()
    before = loopback_bytes()
    for _ in range(_STEPS):
        optimizer.zero_grad()
        model(torch.randn(4, 400)).square().mean().backward()
        optimizer.step()
    sync.finish()
    dist.barrier()
    budget = _STEPS * sum(parameter.nbytes for parameter in model.parameters()) / ratio
    return (loopback_bytes() - before) / dist.get_world_size() / budget


def _measure_cost(ratio: float | None) -> tuple[float, float]:
    """The gradients stay the same, so that the optimizer's step is all else that takes time."""
    model = _layers(2048, 24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    sync = shoestring.torch.Sync(model, optimizer, ratio=ratio) if ratio else None
    for step in range(18):
        if step == 6:
            start = time.process_time()
        for parameter in model.parameters():
            parameter.grad.view(-1)[step::997].normal_()
        optimizer.step()
    seconds = time.process_time() - start
    if sync:
        sync.finish()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / sum(parameter.nbytes for parameter in model.parameters()), seconds
