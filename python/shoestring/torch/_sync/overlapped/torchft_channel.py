"""The channel over the process group that torchft reconfigures with each quorum."""

import logging
import time
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shoestring import Error, Unsupported
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.gloo import pause_at_exit

_PAUSE = 0.5  # seconds between quorums that are too small


class TorchftChannel(Channel):
    """Is the one place that reads what is private in a `torchft.Manager`.

    Attributes:
        failure: The first since the last quorum. Later calls raise it at once.
        has_too_few: Whether that quorum is below the Manager's `min_replica_size`, and so cannot
            commit.
    """

    def __init__(self, manager: Any) -> None:
        if not hasattr(manager, "start_quorum"):
            raise Error(f"expected a torchft.Manager, not {type(manager).__name__}")
        if manager._use_async_quorum:
            raise Unsupported("make the Manager with use_async_quorum=False")
        if manager._replica_world_size_mode.name != "DYNAMIC":
            raise Unsupported("Sync has no use for spares; leave out the Manager's world_size_mode")
        if "gloo" not in manager._pg.getBackendName():
            raise Unsupported("packets are in host memory, so give the Manager a ProcessGroupGloo")
        pause_at_exit()
        self._manager, self._quorum = manager, None
        self.rank, self.ranks, self.has_too_few = 0, 1, False
        self.failure: Exception | None = None

    def join_quorum(self) -> bool:
        """Waits for the replicas, and for any healing. Says whether they have connected anew."""
        manager, had_too_few = self._manager, self.has_too_few
        if had_too_few:
            time.sleep(_PAUSE)
        manager.start_quorum()
        self.rank, self.ranks = manager.participating_rank(), manager.num_participants()
        self.failure, self.has_too_few = manager.errored(), self.ranks < manager._min_replica_size
        if self.has_too_few and not had_too_few:
            logging.getLogger("shoestring").warning(
                "the quorum is smaller than min_replica_size, so training waits for more replicas"
            )
        last, self._quorum = self._quorum, manager._quorum_id
        return bool(last != self._quorum)

    def refuse_round(self, reason: str) -> None:
        """Has the next commit fail."""
        self.failure = Error(reason)

    def commit(self) -> bool:
        """Says whether all ranks of this replica have got through. If not, all connect anew."""
        if self.failure:
            self._manager.report_error(self.failure)
        if not (has_committed := bool(self._manager.should_commit())):
            self._manager._pg.abort()  # The others need not wait for their timeout.
        return has_committed

    def all_to_all(
        self, outgoing: bytes, sent: list[int], received: list[int]
    ) -> npt.NDArray[np.uint8]:
        """As `Channel.all_to_all`. It raises ConnectionError for any failure."""
        source = torch.from_numpy(np.frombuffer(outgoing, np.uint8).copy())
        incoming = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
        if not self.failure:
            try:
                group, options = self._manager._pg, dist.AllToAllOptions()
                group.alltoall_base(incoming, source, received, sent, options).wait()
            except (RuntimeError, OSError) as error:
                self.failure = error.with_traceback(None)  # whose frames hold the sockets open
        if self.failure:
            raise ConnectionError(str(self.failure))
        return incoming.numpy()
