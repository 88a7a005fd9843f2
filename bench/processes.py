"""Real ranks on loopback."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch.distributed as dist


def on_ranks(count: int, work: Callable[..., Any], *arguments: object) -> Any:
    """Gives the first rank's result."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "shoestring.torch"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        jobs = [pool.submit(_as_rank, n, count, folder, work, arguments) for n in range(count)]
        return jobs[0].result()


def loopback_bytes() -> int:
    """Gives all that this machine has sent to itself."""
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def _as_rank(
    rank: int, count: int, folder: str, work: Callable[..., Any], arguments: tuple[object, ...]
) -> Any:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=count, rank=rank)
    result = work(*arguments)
    dist.barrier()
    return result
