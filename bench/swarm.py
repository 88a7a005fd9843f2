"""hivemind's averagers as peers on loopback. The tests use this too."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import hivemind
import torch


@contextmanager
def swarm(
    models: Sequence[list[torch.Tensor]], codecs: Sequence[Any], **more: Any
) -> Iterator[list[Any]]:
    """Gives a started averager for each list of tensors. It averages them in place."""
    with ExitStack() as stack:
        averagers = []
        peers: list[Any] = []
        for tensors, codec in zip(models, codecs, strict=True):
            averagers.append(stack.enter_context(peer(tensors, codec, len(models), peers, **more)))
            peers = peers or averagers[0].dht.get_visible_maddrs()
        yield averagers


@contextmanager
def peer(
    tensors: list[torch.Tensor], codec: Any, size: int, peers: list[Any], **more: Any
) -> Iterator[Any]:
    """Gives one averager of a group of `size`."""
    stay_here = dict.fromkeys(("use_relay", "auto_nat", "nat_port_map"), False)
    dht = hivemind.DHT(peers, start=True, host_maddrs=["/ip4/127.0.0.1/tcp/0"], **stay_here)
    averager = hivemind.DecentralizedAverager(
        tensors,
        dht,
        start=True,
        prefix="swarm",
        compression=codec,
        target_group_size=size,
        min_group_size=size,
        min_matchmaking_time=1.0,
        request_timeout=0.5,
        **more,
    )
    try:
        yield averager
    finally:
        averager.shutdown()
        dht.shutdown()


def average(averagers: Sequence[Any]) -> None:
    """Takes one step of all together."""
    for step in [averager.step(wait=False, timeout=60) for averager in averagers]:
        step.result()
