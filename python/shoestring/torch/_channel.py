"""Bytes between ranks, through a gloo group of their own."""

import hashlib
from contextlib import suppress
from datetime import timedelta
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shoestring import Error

# By the group whose ranks they join. They close when it does.
_CONNECTIONS: WeakKeyDictionary[dist.ProcessGroup, list[object]] = WeakKeyDictionary()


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
        self.rank: int = dist.get_rank(group)
        self.ranks: int = dist.get_world_size(group)
        # `new_group` waits for ranks outside the group. Or else it names the new one by how many
        # groups this rank is in, and hangs if that differs.
        earlier = _CONNECTIONS.setdefault(group, [])
        store = dist.PrefixStore(
            f"shoestring/{len(earlier)}", dist.distributed_c10d._get_process_group_store(group)
        )
        self._gloo = dist.ProcessGroupGloo(store, self.rank, self.ranks, _timeout_of(group))
        earlier.append(self._gloo)

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """Sends a piece to each rank, and gives the pieces from all."""
        source = torch.from_numpy(np.frombuffer(outgoing, np.uint8).copy())
        incoming = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
        self._gloo.alltoall_base(incoming, source, received, sent).wait()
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
        self._gloo.broadcast(host.reshape(-1).view(torch.uint8), 0).wait()
        tensor.detach().copy_(host)

    def check_same(self, what: str, value: object) -> None:
        """Raises on every rank unless all have this value. gloo aborts on sizes that differ."""
        digests = self.gather(hashlib.sha256(repr(value).encode()).digest())
        if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise Error(f"ranks 0 and {odd[0]} differ in {what}")


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    """torch has no public way to ask."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return dist.default_pg_timeout
