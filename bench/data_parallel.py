"""One rank of a run of the small transformer, by any method. `links.py` starts these."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import shoestring.torch
import transformer

LOCAL_STEPS = 20
_LOSSES = 30  # to a curve


class Job(NamedTuple):
    """With `is_timed`, gives the seconds and bytes of each step. Otherwise gives a loss curve."""

    method: str
    steps: int
    is_timed: bool = False
    outer: tuple[float, float] = (0.7, 0.9)  # DiLoCo's rate and momentum


def work(job: Job) -> list[tuple[float, float]]:
    """Trains. A curve is pairs of a step and the held-out loss."""
    model = transformer.Transformer()
    trained, after_step = _prepared(model, job.method, *job.outer)
    optimizer, schedule = transformer.adamw(model, job.steps)
    batches, figures = transformer.batches(dist.get_rank()), []
    for step in range(1, job.steps + 1):
        start, sent = time.perf_counter(), _bytes_sent() if job.is_timed else 0
        optimizer.zero_grad()
        trained(next(batches)).backward()
        optimizer.step()
        schedule.step()
        after_step()
        if job.is_timed:
            figures.append((time.perf_counter() - start, float(_bytes_sent() - sent)))
        elif step % (job.steps // _LOSSES) == 0:
            figures.append((step, model.held_out_loss()))
    return figures


def _prepared(
    model: Any, method: str, rate: float, momentum: float
) -> tuple[Any, Callable[[], object]]:
    """Gives the model to call, and what to call after each step."""
    if method == "DiLoCo":
        return model, _PlainDiLoCo(model, rate, momentum).step
    if method == "DiLoCo, 100×":
        diloco = shoestring.torch.DiLoCo(
            model, LOCAL_STEPS, ratio=100, outer_lr=rate, outer_momentum=momentum
        )
        return model, diloco.step
    # With several buckets, torch's PowerSGD can mix up its collectives on gloo.
    ddp = DistributedDataParallel(model, bucket_cap_mb=100 if method == "PowerSGD" else None)
    if method == "fp16 hook":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method != "all-reduce":
        shoestring.torch.compress_gradients(ddp, ratio=100)
    return ddp, lambda: None


class _PlainDiLoCo:
    """The paper's method, from torch's own parts."""

    def __init__(self, model: Any, rate: float, momentum: float) -> None:
        self._steps, self._parameters = 0, list(model.parameters())
        self._anchors = [parameter.detach().clone() for parameter in self._parameters]
        self._outer = torch.optim.SGD(self._anchors, rate, momentum, nesterov=True)

    def step(self) -> None:
        """As `DiLoCo.step`."""
        self._steps += 1
        if self._steps % LOCAL_STEPS:
            return
        for anchor, parameter in zip(self._anchors, self._parameters, strict=True):
            anchor.grad = (anchor - parameter.detach()) / dist.get_world_size()
            dist.all_reduce(anchor.grad)
        self._outer.step()
        for anchor, parameter in zip(self._anchors, self._parameters, strict=True):
            parameter.detach().copy_(anchor)


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())


if __name__ == "__main__":
    rank, store, jobs = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    print(json.dumps([work(Job(*job)) for job in jobs]))
    dist.destroy_process_group()
