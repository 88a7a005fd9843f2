"""Bringing each owner's updates to every rank, at their true length."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

import shoestring
from shoestring import NonFinite, _core
from shoestring._arguments import pack_options, to_budget
from shoestring._arrays import to_core
from shoestring.torch._shampoo.batch import Batch
from shoestring.torch._sync.gloo import channel_for

_NOT_FINITE = b"not finite"  # in place of a packet, so that every rank raises


class Exchange:
    """With no process group, there is one rank.

    Attributes:
        channel: The one to the other ranks, or None.
        bytes_sent: This rank's updates in the last step, which each other rank gets.
    """

    def __init__(self, group: dist.ProcessGroup | None, ratio: float | None) -> None:
        self.ratio, self.bytes_sent = to_budget(ratio=ratio).ratio, 0
        self.channel = channel_for(group) if group is not None or dist.is_initialized() else None
        self.rank = self.channel.rank if self.channel else 0
        self.ranks = self.channel.ranks if self.channel else 1

    def check_same(self, what: str, value: object) -> None:
        """As `Channel.check_same`."""
        if self.channel:
            self.channel.check_same(what, value)

    def gather(self, data: bytes) -> list[bytes]:
        """As `Channel.gather`."""
        return self.channel.gather(data) if self.channel else [data]

    def spread(
        self, batches: Sequence[Batch], own: dict[Batch, torch.Tensor]
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        """Gives each batch's update plus its residual as it has travelled, on its owner too."""
        self.bytes_sent = 0
        for batch, update in own.items():
            if "residual" in batch.state:
                update.add_(batch.state["residual"][batch.active()])
                if self.ratio is None:
                    batch.state["residual"][batch.active()] = 0
        if self.ratio is not None:
            packets = self.gather(self._pack(own))
            if _NOT_FINITE in packets:
                raise NonFinite(
                    f"an update on rank {packets.index(_NOT_FINITE)} holds a NaN or an infinity "
                    "though the gradients are finite: a weight or the optimizer's state holds one, "
                    "or the step has overflowed. The state has taken this step, but no weight has"
                )
            for batch, residuals in own.items():
                for place, residual in zip(batch.active(), residuals, strict=True):
                    batch.store("residual", place, residual)
        for rank in range(self.ranks):
            theirs = [batch for batch in batches if batch.owner == rank]
            if not theirs:
                continue
            if self.ratio is None:
                updates = self._broadcast(theirs, own)
            else:
                updates = _unpack(packets[rank], theirs)
            yield from zip(theirs, updates, strict=True)

    def _broadcast(
        self, batches: list[Batch], own: dict[Batch, torch.Tensor]
    ) -> list[torch.Tensor]:
        owner = batches[0].owner
        if self.channel is None or self.ranks == 1:
            return [own[batch] for batch in batches]
        sizes = [batch.active_values() for batch in batches]
        if owner == self.rank:
            segment = torch.cat([own.pop(batch).flatten() for batch in batches])
            self.bytes_sent = segment.nbytes
        else:
            segment = batches[0].new_stack(0).new_empty(sum(sizes))
        self.channel.broadcast_in_step(segment, owner)
        return [s.view(-1, *b.shape) for s, b in zip(segment.split(sizes), batches, strict=True)]

    def _pack(self, own: dict[Batch, torch.Tensor]) -> bytes:
        """Packs the updates, and leaves in `own` what the packet lacks."""
        if not own:
            return b""
        sums = {batch: update.cpu().contiguous() for batch, update in own.items()}
        rows = [values.view(-1, batch.shape[-1]) for batch, values in sums.items()]
        cap = to_budget(ratio=self.ratio).cap(sum(values.nbytes for values in rows)) or 0
        least = _core.least_useful_cap(len(rows), sum(values.numel() for values in rows))
        # Preconditioning leaves no low-rank part to look for.
        options = pack_options(max_bytes=max(cap, least), effort="fast")
        try:
            packet = _core.pack_and_subtract(to_core(rows), options)
        except NonFinite:
            return _NOT_FINITE
        own |= {batch: values.to(own[batch].device) for batch, values in sums.items()}
        self.bytes_sent = len(packet)
        return packet


def _unpack(packet: bytes, batches: list[Batch]) -> list[torch.Tensor]:
    nbytes = sum(map(Batch.active_values, batches)) * batches[0].dtype.itemsize
    unpacked = shoestring.unpack(packet, framework="torch", max_decoded_bytes=nbytes)
    return [
        rows.view(-1, *batch.shape).to(batch.tiles[0].parameter.device)
        for batch, rows in zip(batches, unpacked, strict=True)
    ]
