"""One rank of a run of the small transformer, by any method. `links.py` starts these."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import shoestring.torch
import transformer

_LOSSES = 30  # to a curve


class Job(NamedTuple):
    """With `is_timed`, gives the seconds and bytes of each step. Otherwise gives a loss curve."""

    method: str
    steps: int
    is_timed: bool = False


def work(job: Job) -> list[tuple[float, float]]:
    """Trains. A curve is pairs of a step and the held-out loss."""
    model = transformer.Transformer()
    optimizer, schedule = transformer.adamw(model, job.steps)
    trained, finish = _prepared(model, optimizer, job.method)
    batches, figures = transformer.batches(dist.get_rank()), []
    for step in range(1, job.steps + 1):
        start, sent = time.perf_counter(), _bytes_sent() if job.is_timed else 0
        optimizer.zero_grad()
        trained(next(batches)).backward()
        optimizer.step()
        schedule.step()
        if step == job.steps:
            finish()
        if job.is_timed:
            figures.append((time.perf_counter() - start, float(_bytes_sent() - sent)))
        elif step % (job.steps // _LOSSES) == 0:
            figures.append((step, model.held_out_loss()))
    return figures


def _prepared(model: Any, optimizer: Any, method: str) -> tuple[Any, Callable[[], object]]:
    """Gives the model to call, and what to call after the last step."""
    name, _, ratio = method.removesuffix("×").partition(", ")
    if name == "Sync":
        return model, shoestring.torch.Sync(model, optimizer, ratio=float(ratio)).finish
    # With several buckets, torch's PowerSGD can mix up its collectives on gloo.
    ddp = DistributedDataParallel(model, bucket_cap_mb=100 if method == "PowerSGD" else None)
    if method == "fp16 hook":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif name == "our hook":
        shoestring.torch.compress_gradients(ddp, ratio=float(ratio))
    return ddp, lambda: None


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())


if __name__ == "__main__":
    rank, store, jobs = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    print(json.dumps([work(Job(*job)) for job in jobs]))
    dist.destroy_process_group()
