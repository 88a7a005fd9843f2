"""Bringing each owner's updates to every rank, at their true length."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
import torch.distributed as dist

import shoestring
from shoestring import NonFinite, Sender
from shoestring.torch._channel import Channel
from shoestring.torch._shampoo.batch import Batch

_HEADER_BYTES, _BYTES_A_BATCH = 96, 48
_NOT_FINITE = b"not finite"  # in place of a packet, so that every rank raises


class Exchange:
    """With no process group, there is one rank.

    Attributes:
        bytes_sent: This rank's updates in the last step, which each other rank gets.
    """

    def __init__(self, group: dist.ProcessGroup | None, ratio: float | None) -> None:
        Sender(ratio=ratio)  # judges it
        self.ratio, self.bytes_sent = ratio, 0
        self._group = group
        self._channel = Channel(group) if group is not None or dist.is_initialized() else None
        self.rank = self._channel.rank if self._channel else 0
        self.ranks = self._channel.ranks if self._channel else 1

    def check_same(self, what: str, value: object) -> None:
        """As `Channel.check_same`."""
        if self._channel:
            self._channel.check_same(what, value)

    def gather(self, data: bytes) -> list[bytes]:
        """As `Channel.gather`."""
        return self._channel.gather(data) if self._channel else [data]

    def spread(
        self, batches: Sequence[Batch], own: dict[Batch, torch.Tensor]
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Gives each batch's update as it has travelled, on its owner too."""
        self.bytes_sent = 0
        if self.ratio is not None:
            packets = self.gather(self._pack(own, self.ratio))
            if _NOT_FINITE in packets:
                raise NonFinite(
                    f"an update on rank {packets.index(_NOT_FINITE)} holds a NaN or an infinity "
                    "though the gradients are finite: a weight or the optimizer's state holds one, "
                    "or the step has overflowed. The state has taken this step, but no weight has"
                )
        for rank in range(self.ranks):
            theirs = [batch for batch in batches if batch.owner == rank]
            if not theirs:
                continue
            if self.ratio is None:
                updates = self._broadcast(theirs, own)
            else:
                updates = _unpack(packets[rank], theirs, own)
            yield from zip(theirs, updates, strict=True)

    def _broadcast(
        self, batches: list[Batch], own: dict[Batch, torch.Tensor]
    ) -> list[torch.Tensor]:
        owner = batches[0].owner
        if self.ranks == 1:
            return [own[batch] for batch in batches]
        sizes = [batch.active_values() for batch in batches]
        if owner == self.rank:
            segment = torch.cat([own.pop(batch).flatten() for batch in batches])
            self.bytes_sent = segment.nbytes
        else:
            segment = batches[0].new_stack(0).new_empty(sum(sizes))
        dist.broadcast(segment, self._members[owner], self._group)
        return [s.view(-1, *b.shape) for s, b in zip(segment.split(sizes), batches, strict=True)]

    def _pack(self, own: dict[Batch, torch.Tensor], ratio: float) -> bytes:
        """Adds the residuals to `own`."""
        if not own:
            return b""
        for batch, update in own.items():
            update.add_(batch.state["residual"][batch.active()])
        # The greatest and least values are finite only if all are.
        if (
            not torch.stack([b for update in own.values() for b in update.aminmax()])
            .isfinite()
            .all()
        ):
            return _NOT_FINITE
        cap = sum(update.nbytes for update in own.values()) / ratio
        cap = max(cap, _HEADER_BYTES + _BYTES_A_BATCH * len(own))
        # Preconditioning leaves no low-rank part to look for.
        rows = [update.view(-1, batch.shape[-1]) for batch, update in own.items()]
        packet = shoestring.pack(rows, max_bytes=int(cap), effort="fast")
        self.bytes_sent = len(packet)
        return packet

    @cached_property
    def _members(self) -> list[int]:
        return dist.get_process_group_ranks(self._group or dist.group.WORLD)


def _unpack(
    packet: bytes, batches: list[Batch], own: dict[Batch, torch.Tensor]
) -> list[torch.Tensor]:
    """Keeps what the packet lacks, if it is this rank's."""
    nbytes = sum(map(Batch.active_values, batches)) * batches[0].dtype.itemsize
    unpacked = shoestring.unpack(packet, framework="torch", max_decoded_bytes=nbytes)
    updates = []
    for batch, rows in zip(batches, unpacked, strict=True):
        updates.append(update := rows.view(-1, *batch.shape).to(batch.tiles[0].parameter.device))
        if batch in own:
            batch.state["residual"][batch.active()] = own[batch] - update
    return updates
