"""Real torchft replicas on loopback, one of which is killed, stalled or restarted."""

import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import shoestring.torch

_TIMEOUT = timedelta(seconds=2)
_STALL = 3.5  # seconds, which is past that timeout
_HANG = 90  # seconds
_REPLICAS, _STEPS = 3, 40

CONTEXT = multiprocessing.get_context("forkserver")


class Fault(NamedTuple):
    """Strikes at one of a replica's `point`s: before or after a quorum, a message or a commit."""

    kind: str
    replica: int
    point: int

    @classmethod
    def draw(cls, seed: int) -> "Fault":
        """The kinds take turns."""
        draws = random.Random(seed)
        kind = ("kill", "stall", "restart")[seed % 3]
        return cls(kind, draws.randrange(_REPLICAS), draws.randrange(1, 60))


@contextmanager
def lighthouse(replicas: int = 1) -> Iterator[str]:
    """Gives the address of one that waits for so many."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("127.0.0.1:0", replicas, 1000, 10, 1500)
    try:
        yield "http://127.0.0.1:" + server.address().rpartition(":")[2]
    finally:
        server.shutdown()


def manager_for(address: str, replica: int, store: Any, **settings: Any) -> Any:
    """Gives a Manager that heals through its process group, and so stays on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    logging.getLogger("torchft").setLevel(logging.CRITICAL)
    timeout = settings.pop("timeout", _TIMEOUT)
    group = torchft.ProcessGroupGloo(timeout)
    defaults = {"load_state_dict": None, "state_dict": None, "rank": 0, "world_size": 1}
    defaults["min_replica_size"] = 1
    return torchft.Manager(
        group,
        use_async_quorum=False,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=address,
        replica_id=f"replica_{replica}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
        **defaults | settings,
    )


def new_store() -> Any:
    """Gives a replica's own."""
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def trial(fault: Fault) -> list[tuple[str, float] | None]:
    """Gives each replica's last fingerprint and share of the first loss, or None if it has died."""
    with lighthouse() as address, tempfile.TemporaryDirectory() as name:
        folder, ready = Path(name), CONTEXT.Barrier(_REPLICAS)

        def start(replica: int, is_first: bool) -> Any:
            arguments = (address, replica, fault, folder, ready if is_first else None)
            process = CONTEXT.Process(target=_train, args=arguments)
            process.start()
            return process

        processes = [start(replica, True) for replica in range(_REPLICAS)]
        try:
            _wait_for((folder / "struck").exists)
            if fault.kind == "stall":
                time.sleep(_STALL)
                os.kill(processes[fault.replica].pid, signal.SIGCONT)
            elif fault.kind == "restart":
                processes[fault.replica].join()
                processes[fault.replica] = start(fault.replica, False)
            _wait_for(lambda: not any(process.is_alive() for process in processes))
        finally:
            for process in processes:
                process.kill()
        paths = [folder / f"{replica}.pt" for replica in range(_REPLICAS)]
        return [torch.load(path) if path.exists() else None for path in paths]


def _wait_for(has_happened: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _HANG
    while not has_happened():
        if time.monotonic() > deadline:
            raise TimeoutError("the replicas hang")
        time.sleep(0.02)


def _train(address: str, replica: int, fault: Fault, folder: Path, ready: Any) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(replica)
    model = nn.Sequential(nn.Linear(100, 600), nn.BatchNorm1d(600), nn.Tanh(), nn.Linear(600, 10))
    optimizer, store = torch.optim.AdamW(model.parameters(), 3e-3), new_store()
    heals = {"load_state_dict": optimizer.load_state_dict, "state_dict": optimizer.state_dict}
    manager = manager_for(address, replica, store, **heals)
    if ready:
        ready.wait(_HANG)
        if replica == fault.replica:
            _arm(manager, fault, folder / "struck")
    sync = shoestring.torch.Sync(model, optimizer, ratio=30, manager=manager)

    def loss() -> torch.Tensor:
        inputs = torch.randn(32, 100)
        return (model(inputs) - inputs[:, :10]).square().mean()

    # All go on until the fault is over, so that one which comes back finds the others.
    first, over = loss().item(), folder / ("struck" if fault.kind == "kill" else "back")
    while sync.stats().steps < _STEPS or not over.exists():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        time.sleep(0.005)
        is_back = (folder / "struck").exists() and manager.num_participants() == _REPLICAS
        if replica == fault.replica and is_back and sync.stats().steps >= _STEPS:
            over.touch()
    sync.finish()
    result = shoestring.fingerprint(model.state_dict()), loss().item() / first
    torch.save(result, folder / f"{replica}.pt")
    manager.shutdown(wait=False)


def _arm(manager: Any, fault: Fault, struck: Path) -> None:
    points = iter(range(1 << 60))

    def pass_a_point() -> None:
        if next(points) == fault.point:
            struck.touch()
            os.kill(os.getpid(), signal.SIGSTOP if fault.kind == "stall" else signal.SIGKILL)

    def watch(owner: Any, name: str) -> None:
        call = getattr(owner, name)

        def watched(*arguments: Any) -> Any:
            pass_a_point()
            result = call(*arguments)
            pass_a_point()
            return result

        setattr(owner, name, watched)

    watch(manager, "start_quorum")
    watch(manager._pg, "alltoall_base")
    watch(manager, "should_commit")
