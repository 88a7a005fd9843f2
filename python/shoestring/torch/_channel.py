"""Bytes between ranks, through a gloo group of their own."""

import hashlib
from contextlib import suppress
from datetime import timedelta

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shoestring import Error


class Channel:
    """Joins the ranks of `group`, all of which must make one at the same point.

    Packets are in host memory, whatever the group's backend. And other threads may use the group
    at any time, as SyncBatchNorm does in a backward pass, which would mix up the collectives.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise Error("call torch.distributed.init_process_group first, or start with torchrun")
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise Error("this process is not in the group")
        members = dist.get_process_group_ranks(group)
        self._group = dist.new_group(
            members,
            _timeout_of(group),
            "gloo",
            use_local_synchronization=len(members) < dist.get_world_size(),
        )
        self.rank: int = dist.get_rank(self._group)
        self.ranks = len(members)

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """Sends a piece to each rank, and gives the pieces from all."""
        source = torch.from_numpy(np.frombuffer(outgoing, np.uint8).copy())
        incoming = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
        dist.all_to_all_single(incoming, source, received, sent, self._group)
        return incoming.numpy()

    def gather(self, data: bytes) -> list[bytes]:
        """Gives every rank's data, whose sizes may differ."""
        eights = [8] * self.ranks
        lengths = self.all_to_all(len(data).to_bytes(8, "little") * self.ranks, eights, eights)
        sizes = lengths.view("<u8").tolist()
        incoming = self.all_to_all(data * self.ranks, [len(data)] * self.ranks, sizes)
        return [piece.tobytes() for piece in np.split(incoming, np.cumsum(sizes[:-1], dtype=int))]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites the tensor with the first rank's."""
        host = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        first = dist.get_global_rank(self._group, 0)
        dist.broadcast(host.reshape(-1).view(torch.uint8), first, self._group)
        tensor.detach().copy_(host)

    def check_same(self, what: str, value: object) -> None:
        """Raises on every rank unless all have this value. gloo aborts on sizes that differ."""
        digests = self.gather(hashlib.sha256(repr(value).encode()).digest())
        if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise Error(f"ranks 0 and {odd[0]} differ in {what}")


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """A new group does not inherit it, and torch has no public way to ask."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return None
