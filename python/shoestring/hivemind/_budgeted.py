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
    """A `compression` for hivemind's averagers that sends gradients as packets.

    Each part of a tensor, and each reply, takes its bytes divided by `ratio`, plus 128. All peers
    end with the same mean. Weights and optimizer state travel exactly. There is no error feedback.

    Every peer must make one before its averager starts, because making one is what teaches
    hivemind's all-reduce to use packets.

    Args:
        ratio: A whole number from 1 to 1023, and the same on all peers.

    Attributes:
        compression_type: `NONE`, since hivemind requires a type. Each message has its own type,
            which peers without shoestring refuse.

    Raises:
        Error: The ratio is not such a number.

    Examples:
        >>> import torch
        >>> from hivemind.compression import CompressionInfo
        >>> from shoestring.hivemind import BudgetedCompression
        >>> compression, gradient = BudgetedCompression(ratio=8), torch.randn(300, 200)
        >>> info = CompressionInfo.from_tensor(gradient)
        >>> message = compression.compress(gradient, info)
        >>> len(message.buffer) <= gradient.nbytes / 8 + 128
        True
        >>> compression.extract(message).shape
        torch.Size([300, 200])
        >>> round(compression.estimate_compression_ratio(info), 2)
        0.14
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
        """Packs one part of a tensor. hivemind calls this.

        Weights, optimizer state, integers, and a part with a NaN or an infinity are sent as `NONE`.

        Args:
            tensor: The part.
            info: What hivemind knows of the whole tensor, such as its shape and its role.
            allow_inplace: Ignored, since the tensor is never written to.

        Returns:
            hivemind's message for that part.
        """
        is_state = info.role in (TensorRole.PARAMETER, TensorRole.OPTIMIZER)
        if is_state or not tensor.is_floating_point() or not tensor.isfinite().all():
            return NoCompression().compress(tensor, info)
        width = math.prod(info.descriptor.shape[1:])
        return write_packet(tensor, PacketType(self._ratio, width if 1 < width < WIDTHS else 0))

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """Reads a message. hivemind calls this.

        Args:
            serialized_tensor: A message with a packet, or of one of hivemind's own types.

        Returns:
            The tensor.

        Raises:
            CorruptPacket: The packet is damaged, or does not fit the message's shape.
        """
        return read_message(serialized_tensor)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        """Tells hivemind how far a tensor will shrink, from which it sizes the parts.

        Args:
            info: Ignored.

        Returns:
            One over the ratio, but at least 1/7, so that a part still fits a message as `NONE`.
        """
        return max(1 / self._ratio, 1 / 7)

    def __repr__(self) -> str:
        return f"shoestring.hivemind.BudgetedCompression({self._ratio})"
