"""Bytes between ranks, over any transport that can do an all-to-all."""

import hashlib
from abc import ABC, abstractmethod

import numpy as np
import numpy.typing as npt
import torch

from shoestring import Error


class Channel(ABC):
    """Joins some ranks. All of them make the same calls in the same order, one call at a time.

    A transport gives `all_to_all`, and the rest follows from that.

    Attributes:
        rank: This one's place among them.
        ranks: Their number.
    """

    rank: int
    ranks: int

    @abstractmethod
    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """Sends the next `sent[i]` bytes to rank i, and gives `received[i]` from it, end to end."""

    def gather(self, data: bytes) -> list[bytes]:
        """Gives every rank's data, whose sizes may differ."""
        eights = [8] * self.ranks
        lengths = self.all_to_all(len(data).to_bytes(8, "little") * self.ranks, eights, eights)
        sizes = lengths.view("<u8").tolist()
        incoming = self.all_to_all(data * self.ranks, [len(data)] * self.ranks, sizes)
        return [piece.tobytes() for piece in np.split(incoming, np.cumsum(sizes[:-1], dtype=int))]

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Overwrites the tensor, on any device, with that of rank `source`."""
        host = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._broadcast_bytes(host.reshape(-1).view(torch.uint8), source)
        tensor.detach().copy_(host)

    def broadcast_in_step(self, tensor: torch.Tensor, source: int) -> None:
        """As `broadcast`, for a contiguous tensor, at a time when no backward pass is running.

        A transport may then have a quicker way, such as from one GPU straight to another.
        """
        self.broadcast(tensor, source)

    def close(self) -> None:  # noqa: B027
        """Lets go of any connections. No call may be running, and none may follow."""

    def is_any(self, is_so: bool) -> bool:
        """Says whether any rank has given True."""
        ones = [1] * self.ranks
        return bool(self.all_to_all(bytes([is_so]) * self.ranks, ones, ones).any())

    def check_same(self, what: str, value: object) -> None:
        """Raises on every rank unless all have this value. gloo aborts on sizes that differ."""
        digests = self.gather(hashlib.sha256(repr(value).encode()).digest())
        if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise Error(f"ranks 0 and {odd[0]} differ in {what}")

    def _broadcast_bytes(self, octets: torch.Tensor, source: int) -> None:
        own = octets.numpy().tobytes() if self.rank == source else b""
        received = [len(octets) * (rank == source) for rank in range(self.ranks)]
        octets.numpy()[:] = self.all_to_all(own * self.ranks, [len(own)] * self.ranks, received)


class CountingChannel(Channel):
    """Passes all calls on to another.

    Attributes:
        bytes_sent: To the other ranks, so far.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.rank, self.ranks, self.bytes_sent = channel.rank, channel.ranks, 0

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """As `Channel.all_to_all`."""
        self.bytes_sent += sum(sent) - sent[self.rank]
        return self._channel.all_to_all(outgoing, sent, received)
