"""The channel for a process group of torch. It is the one place that uses torch's private calls."""

import atexit
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shoestring import Error
from shoestring.torch._sync.channel import Channel

# By the group whose ranks they join. They close when it does.
_CONNECTIONS: WeakKeyDictionary[dist.ProcessGroup, list[object]] = WeakKeyDictionary()


def channel_for(group: dist.ProcessGroup | Channel | None) -> Channel:
    """Gives a channel that is handed in as it is, and otherwise opens one. None is all ranks."""
    return group if isinstance(group, Channel) else GlooChannel(group)


class GlooChannel(Channel):
    """Joins the ranks of `group` in a gloo group of its own. All must make one at the same point.

    Packets are in host memory, whatever the group's backend. And other threads may use the group
    at any time, as SyncBatchNorm does in a backward pass, which would mix up the collectives.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise Error("call torch.distributed.init_process_group first, or start with torchrun")
        self._group = group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise Error("this process is not in the group")
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        pause_at_exit()
        # `new_group` waits for ranks outside the group. Or else it names the new one by how many
        # groups this rank is in, and hangs if that differs.
        earlier = _CONNECTIONS.setdefault(group, [])
        self.store = store = dist.PrefixStore(f"shoestring/{len(earlier)}", store_of(group))
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.ranks, _timeout_of(group))
        earlier.append(self._gloo)
        # A rank that raised and left now would break the others' connecting, and hide the cause.
        self._gloo.barrier().wait()

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """As `Channel.all_to_all`."""
        source = torch.from_numpy(np.frombuffer(outgoing, np.uint8).copy())
        incoming = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
        self._gloo.alltoall_base(incoming, source, received, sent).wait()
        return incoming.numpy()

    def broadcast_in_step(self, tensor: torch.Tensor, source: int) -> None:
        """Uses the group's own backend, so a tensor on a GPU stays there."""
        dist.broadcast(tensor, dist.get_global_rank(self._group, source), self._group)

    def send_to(self, rank: int, data: memoryview) -> None:
        """Sends to one rank. Another thread may be in a collective meanwhile."""
        self._gloo.send([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()

    def receive_from(self, rank: int, nbytes: int) -> bytearray:
        """Receives what that rank gives to `send_to`."""
        data = bytearray(nbytes)
        self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return data

    def close(self) -> None:
        """As `Channel.close`."""
        connections = _CONNECTIONS.get(self._group, [])
        connections[:] = [None if each is self._gloo else each for each in connections]
        self._gloo = None

    def _broadcast_bytes(self, octets: torch.Tensor, source: int) -> None:
        self._gloo.broadcast(octets, source).wait()


@cache
def pause_at_exit() -> None:
    """Lets gloo's threads take the GIL before Python ends. Taking it later aborts the process.

    They need it to let go of a collective's tensors, which they do after `wait` has returned.
    torch has no call that waits for that, and DDP keeps them alive past `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.1)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Gives the one through which its ranks have found each other."""
    return dist.distributed_c10d._get_process_group_store(group)


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    """torch has no public way to ask."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return dist.default_pg_timeout
