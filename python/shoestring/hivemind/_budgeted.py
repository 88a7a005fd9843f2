"""Packets in hivemind's all-reduce, between peers that all have shoestring."""

import math

import torch
from hivemind.compression import CompressionBase, CompressionInfo, TensorRole
from hivemind.proto import runtime_pb2

from shoestring import Error
from shoestring.hivemind import _all_reduce
from shoestring.hivemind._messages import RATIOS, WIDTHS, PacketType, read_message, write_packet
from shoestring.hivemind._wire_types import NoCompression


class BudgetedCompression(CompressionBase):
    """Sends each part of a gradient in its bytes over `ratio`, plus 128. So do the replies.

    Making one teaches hivemind's all-reduce to use packets, so make it before the averager starts.
    All peers end with the same mean. Weights and optimizer state travel exactly.

    Args:
        ratio: A whole number from 1 to 1023, and the same on all peers.
    """

    compression_type = runtime_pb2.CompressionType.NONE  # Messages have a `PacketType` instead.

    def __init__(self, ratio: int) -> None:
        if ratio not in range(1, RATIOS):
            raise Error(f"ratio must be a whole number from 1 to {RATIOS - 1}, not {ratio!r}")
        self._ratio: int = int(ratio)
        _all_reduce.install()

    def compress(
        self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False
    ) -> runtime_pb2.Tensor:
        """Never writes to the tensor. Integers, and a part with a NaN or Inf, are sent as NONE."""
        is_state = info.role in (TensorRole.PARAMETER, TensorRole.OPTIMIZER)
        if is_state or not tensor.is_floating_point() or not tensor.isfinite().all():
            return NoCompression().compress(tensor, info)
        width = math.prod(info.descriptor.shape[1:])
        return write_packet(tensor, PacketType(self._ratio, width if 1 < width < WIDTHS else 0))

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """Reads packets, and hivemind's own types."""
        return read_message(serialized_tensor)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        """Keeps a part under hivemind's limit on messages even if it is sent as NONE."""
        return max(1 / self._ratio, 1 / 7)

    def __repr__(self) -> str:
        return f"shoestring.hivemind.BudgetedCompression({self._ratio})"
