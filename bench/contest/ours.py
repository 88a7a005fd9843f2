"""The real `Sync` and `DiLoCo`, whose ranks are joined by queues in place of sockets."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import nn

import shoestring.torch
from contest.method import Backward, LocalSteps
from shoestring.torch._sync.channel import Channel


class _QueueChannel(Channel):
    def __init__(self, rank: int, queues: Sequence[Sequence[SimpleQueue[bytes]]]) -> None:
        self.rank, self.ranks, self.bytes_received = rank, len(queues), 0
        self._queues = queues  # by sender and receiver

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """As `Channel.all_to_all`."""
        ends = np.cumsum(sent).tolist()
        for queue, end, size in zip(self._queues[self.rank], ends, sent, strict=True):
            queue.put(outgoing[end - size : end])
        self.bytes_received += sum(received) - received[self.rank]
        incoming = bytearray().join(row[self.rank].get(timeout=600) for row in self._queues)
        return np.frombuffer(incoming, np.uint8)


class _Joined(LocalSteps):
    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        queues = [[SimpleQueue[bytes]() for _ in range(ranks)] for _ in range(ranks)]
        self.channels = [_QueueChannel(rank, queues) for rank in range(ranks)]
        self._pool = ThreadPoolExecutor(ranks)

    def on_all_ranks(self, call: Callable[[int], Any]) -> list[Any]:
        """Is for a call that waits for the other ranks."""
        return list(self._pool.map(call, range(self.ranks)))

    def figures(self, stats: Sequence[shoestring.torch.Stats]) -> dict[str, float]:
        """Bytes are those of the rank that has the most, to or from all others together."""
        self.bytes_sent = max(own.bytes_sent for own in stats)
        received = max(channel.bytes_received for channel in self.channels)
        return {"bytes_received": received, "lag": stats[0].lag, "starved": len(stats[0].starved)}


class Sync(_Joined):
    """With no other setting than its ratio."""

    def __init__(
        self, model: nn.Module, ranks: int, rate: float, clips: bool, ratio: float
    ) -> None:
        super().__init__(model, ranks, rate, clips)
        self._syncs = self.on_all_ranks(
            lambda rank: shoestring.torch.Sync(
                self.models[rank], self.optimizers[rank], ratio=ratio, group=self.channels[rank]
            )
        )

    def finish(self) -> dict[str, float]:
        """As `Method.finish`."""
        self.on_all_ranks(lambda rank: self._syncs[rank].finish())
        return self.figures([sync.stats() for sync in self._syncs])


class DiLoCo(_Joined):
    """Meets as often as SparseLoCo, with packets of the same size and the default outer step."""

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__(model, ranks, rate, clips)
        self._dilocos = self.on_all_ranks(
            lambda rank: shoestring.torch.DiLoCo(
                self.models[rank], 15, ratio=219, group=self.channels[rank]
            )
        )

    def step(self, backward: Backward) -> None:
        """As `Method.step`."""
        super().step(backward)
        self.on_all_ranks(lambda rank: self._dilocos[rank].step())

    def finish(self) -> dict[str, float]:
        """As `Method.finish`."""
        self.on_all_ranks(lambda rank: self._dilocos[rank].sync())
        return self.figures([diloco.stats() for diloco in self._dilocos])
