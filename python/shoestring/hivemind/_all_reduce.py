"""hivemind's all-reduce, changed so that all peers end with one mean when parts travel as packets.

In hivemind's own, the owner of a part replies to each peer with the mean less what that peer sent.
The peer adds this to its exact values, and so keeps its own rounding error. Here the owner packs
the mean itself, once, and every peer takes what that packet holds, the owner too.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Any

import torch
from hivemind.averaging import allreduce, averager
from hivemind.averaging.partition import BannedException
from hivemind.compression import CompressionBase, CompressionInfo, TensorRole
from hivemind.proto import averaging_pb2, runtime_pb2
from hivemind.utils import amap_in_executor

from shoestring.hivemind._messages import PacketType, read_message, write_packet
from shoestring.hivemind._wire_types import NoCompression

_SAMPLES = 1024
# By an averager's prefix and shapes, a sample of each tensor as the last round left it.
_LAST_SAMPLES: dict[object, list[torch.Tensor]] = {}


def install() -> None:
    """Has the averagers that start from now on use this all-reduce."""
    averager.AllReduceRunner = _Runner
    allreduce.deserialize_torch_tensor = _read_marking_packets
    averager.deserialize_torch_tensor = read_message
    # The state that a new peer downloads is its weights, whatever roles hivemind gives them.
    averager.DecentralizedAverager.state_compression = property(
        lambda self: _ExactFor(vars(self)["state_compression"], None),
        lambda self, compression: vars(self).update(state_compression=compression),
    )


def _read_marking_packets(message: runtime_pb2.Tensor) -> torch.Tensor:
    tensor = read_message(message)
    tensor.is_from_packet = PacketType.of(message) is not None
    return tensor


class _Runner(allreduce.AllReduceRunner):
    """Does just as hivemind's own for a part that no peer sends as a packet."""

    def __init__(self, *, tensors: Sequence[torch.Tensor], **settings: Any) -> None:
        super().__init__(tensors=tensors, **settings)
        parts, reducer = self.tensor_part_container, self.tensor_part_reducer
        self._key = self._prefix, tuple(tensor.shape for tensor in tensors)
        self._samples = [_sample(tensor) for tensor in tensors]
        lasts = _LAST_SAMPLES.get(self._key, self._samples)
        kept = [
            info
            for info, now, last in zip(parts.tensor_infos, self._samples, lasts, strict=True)
            if info.role != TensorRole.GRADIENT and 2 * (now - last).norm() < now.norm()
        ]
        parts.compression = _ExactFor(parts.compression, kept)
        self._own_parts = list(
            parts._input_parts_by_peer[self.ordered_peer_ids.index(self.peer_id)]
        )
        self._types: defaultdict[int, set[PacketType | None]] = defaultdict(set)
        self._replies: dict[int, asyncio.Future[tuple[runtime_pb2.Tensor, torch.Tensor]]] = {}
        self._accumulate, reducer.accumulate_part = reducer.accumulate_part, self._common_mean
        self._register, parts.register_processed_part = parts.register_processed_part, self._take

    async def run(self) -> AsyncIterator[torch.Tensor]:
        """Gives the change to each tensor."""
        samples = _LAST_SAMPLES[self._key] = list(self._samples)
        changes, index = super().run(), 0
        try:
            async for change in changes:
                samples[index] = samples[index] + _sample(change)
                index += 1
                yield change
        finally:
            await changes.aclose()

    async def _common_mean(
        self, sender_index: int, part_index: int, part: torch.Tensor, weight: float = 1.0
    ) -> torch.Tensor:
        mean = await self._accumulate(sender_index, part_index, part, weight=weight)
        if not any(self._types[part_index]):
            return mean
        if part_index not in self._replies:
            loop = asyncio.get_running_loop()
            self._replies[part_index] = loop.run_in_executor(
                None, self._pack_mean, part_index, mean
            )
        return (await asyncio.shield(self._replies[part_index]))[1]

    def _pack_mean(
        self, part_index: int, mean: torch.Tensor
    ) -> tuple[runtime_pb2.Tensor, torch.Tensor]:
        """The mean is exact if any peer has kept its own part so."""
        kind, *others = self._types[part_index]
        own, info = self._own_parts[part_index]
        is_kept = self.tensor_part_container.compression.keeps(info)
        if not kind or others or is_kept or not mean.isfinite().all():
            kind = PacketType(0, 0)
        message = write_packet(mean.to(own.dtype), kind)
        return message, read_message(message)

    def _take(self, peer_index: int, part_index: int, part: torch.Tensor) -> None:
        """A reply that is a packet holds the mean, where hivemind expects the change."""
        if getattr(part, "is_from_packet", False):
            part = part - self.tensor_part_container._input_parts_by_peer[peer_index][part_index][0]
        self._register(peer_index, part_index, part)

    async def _accumulate_parts_streaming(
        self, stream: AsyncIterator[averaging_pb2.AveragingData], sender_index: int
    ) -> AsyncIterator[averaging_pb2.AveragingData]:
        loop, done = asyncio.get_running_loop(), 0
        requests = amap_in_executor(
            lambda request: (request, read_message(request.tensor_part)),
            stream,
            max_prefetch=self.tensor_part_container.prefetch,
        )
        try:
            async for request, part in requests:
                self._types[done].add(PacketType.of(request.tensor_part))
                mean = await self._common_mean(sender_index, done, part, request.weight)
                done += 1
                if packed := self._replies.get(done - 1):
                    reply = packed.result()[0]
                else:
                    arguments = mean - part, request.tensor_part.compression
                    reply = await loop.run_in_executor(
                        None, allreduce.serialize_torch_tensor, *arguments
                    )
                yield averaging_pb2.AveragingData(
                    code=averaging_pb2.AVERAGED_PART, tensor_part=reply
                )
        except BannedException:
            return
        finally:
            if done != self.tensor_part_reducer.num_parts:
                await self._ban_sender(self.sender_peer_ids[sender_index])


class _ExactFor(CompressionBase):
    """Sends some tensors as they are, where the compression would make packets of them.

    They are those that hold much the same as the last round left, as weights do. A packet's error
    goes by the size of the values, and would swamp the little that has changed. Nothing is known in
    the first round, so that is exact too. With `infos` of None, it keeps all tensors.
    """

    def __init__(self, compression: CompressionBase, infos: list[CompressionInfo] | None) -> None:
        self._compression = compression
        self._descriptors = None if infos is None else {id(info.descriptor) for info in infos}

    def keeps(self, info: CompressionInfo) -> bool:
        """Takes the info of a tensor or of a part."""
        return self._descriptors is None or id(info.descriptor) in self._descriptors

    def compress(
        self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False
    ) -> runtime_pb2.Tensor:
        """Only the message shows which codec an adaptive compression has chosen."""
        message = self._compression.compress(tensor, info, allow_inplace)
        if self.keeps(info) and PacketType.of(message):
            return NoCompression().compress(tensor, info)
        return message

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """As the compression does."""
        return self._compression.extract(serialized_tensor)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        """As the compression does."""
        return float(self._compression.estimate_compression_ratio(info))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[_places(tensor.numel())].double()


@cache
def _places(count: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return (
        torch.randint(count, (_SAMPLES,), generator=seeded)
        if count > _SAMPLES
        else torch.arange(count)
    )
