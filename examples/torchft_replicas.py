"""Sync under torchft: three replicas train on this machine, and one is killed and comes back.

make example-torchft
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import pictures
import shoestring.torch

REPLICAS, LOOPBACK, TIMEOUT = 3, "127.0.0.1", timedelta(seconds=30)


def train(
    replica: int, lighthouse: str, last_step: Any, steps_seen: Any, company_seen: Any
) -> None:
    """Is one replica's program, at its first start and at any later one."""
    model = pictures.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(TIMEOUT)
    manager = torchft.Manager(
        group,
        load_state_dict=optimizer.load_state_dict,  # Sync heals the weights itself.
        state_dict=optimizer.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{replica}",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        # Under torchrun, the environment gives the rest.
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=store.port,
        hostname=LOOPBACK,
    )
    sync = shoestring.torch.Sync(model, optimizer, ratio=300, manager=manager)

    for loss in pictures.losses(model, 100_000, replica):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps_seen[replica] = step = sync.stats().steps  # Healing moves this on.
        if (company := manager.num_participants()) != company_seen[replica]:
            print(f"replica {replica} is at step {step}, among {company}", flush=True)
            company_seen[replica] = company
        if step >= last_step.value:
            break
    sync.finish()
    fingerprint, accuracy = shoestring.fingerprint(model.state_dict()), pictures.accuracy(model)
    print(f"replica {replica} holds {fingerprint}, with an accuracy of {accuracy:.1%}", flush=True)
    manager.shutdown()


def main(steps: int) -> None:
    """Kills the last replica after so many steps, and ends as many after it is back."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    lighthouse = LighthouseServer(f"{LOOPBACK}:0", min_replicas=2, heartbeat_timeout_ms=2000)
    address = f"http://{LOOPBACK}:{lighthouse.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("spawn")
    last_step = context.RawValue("q", sys.maxsize)
    steps_seen, company_seen = context.RawArray("q", REPLICAS), context.RawArray("q", REPLICAS)

    def start(replica: int) -> Any:
        arguments = (replica, address, last_step, steps_seen, company_seen)
        process = context.Process(target=train, args=arguments, daemon=True)
        process.start()
        return process

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            if not all(process.is_alive() for process in processes):
                sys.exit("a replica has failed")
            time.sleep(0.01)

    processes = [start(replica) for replica in range(REPLICAS)]
    wait_until(lambda: min(company_seen) == REPLICAS and steps_seen[-1] >= steps)
    victim = processes.pop()
    victim.kill()
    victim.join()
    print(f"replica {REPLICAS - 1} has been killed", flush=True)
    wait_until(lambda: company_seen[0] == REPLICAS - 1)
    print(f"replica {REPLICAS - 1} is started again", flush=True)
    steps_seen[-1] = company_seen[-1] = 0
    processes.append(start(REPLICAS - 1))
    wait_until(lambda: company_seen[-1] == REPLICAS and steps_seen[-1] >= steps)
    last_step.value = steps_seen[-1] + steps
    for process in processes:
        process.join()
    lighthouse.shutdown()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
