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


def pass_as_launched() -> None:
    """Tells a host such as Accelerate of the group that `on_ranks` has made."""
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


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
