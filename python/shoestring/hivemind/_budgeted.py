"""Packets in hivemind's all-reduce, between peers that all have shoestring."""

import math
from typing import Any, NamedTuple

import torch
from hivemind.averaging import allreduce, averager
from hivemind.compression import CompressionBase, CompressionInfo, serialization
from hivemind.proto import runtime_pb2

import shoestring
from shoestring import CorruptPacket, Error
from shoestring.hivemind._wire_types import NoCompression

_HEADER_BYTES = 128
_RATIOS, _WIDTHS, _FIRST_TYPE = 1 << 10, 1 << 20, 1 << 30


class _Type(NamedTuple):
    """A reply is written from the message's type alone, so the type's number holds the settings.

    A peer without shoestring knows no such number, and refuses the message.
    """

    ratio: int
    width: int  # of the tensor's rows, which hivemind has flattened; 0 for a vector

    @classmethod
    def of(cls, number: int) -> "_Type | None":
        """Gives None for any other type."""
        width, ratio = divmod(number - _FIRST_TYPE, _RATIOS)
        return cls(ratio, width) if number >= _FIRST_TYPE and ratio else None

    @property
    def number(self) -> int:
        """Undoes `of`."""
        return _FIRST_TYPE + self.width * _RATIOS + self.ratio


class BudgetedCompression(CompressionBase):
    """Sends each part of a tensor in its bytes over `ratio`, plus 128. So do the replies.

    Making one teaches hivemind's all-reduce to read packets, so make it before the averager starts.
    There is no error feedback, and peers end with slightly different means.

    Args:
        ratio: A whole number from 1 to 1023, and the same on all peers.
    """

    compression_type = runtime_pb2.CompressionType.NONE  # for those who ask; messages have `_Type`

    def __init__(self, ratio: int) -> None:
        if ratio not in range(1, _RATIOS):
            raise Error(f"ratio must be a whole number from 1 to {_RATIOS - 1}, not {ratio!r}")
        self._ratio: int = int(ratio)
        allreduce.serialize_torch_tensor = _serialize
        allreduce.deserialize_torch_tensor = averager.deserialize_torch_tensor = _deserialize

    def compress(
        self, tensor: torch.Tensor, info: CompressionInfo, allow_inplace: bool = False
    ) -> runtime_pb2.Tensor:
        """Never writes to the tensor. Integers, and a part with a NaN or Inf, are sent as NONE."""
        width = math.prod(info.descriptor.shape[1:])
        return _serialize(tensor, _Type(self._ratio, width if 1 < width < _WIDTHS else 0).number)

    def extract(self, serialized_tensor: runtime_pb2.Tensor) -> torch.Tensor:
        """Reads packets, and hivemind's own types."""
        return _deserialize(serialized_tensor)

    def estimate_compression_ratio(self, info: CompressionInfo) -> float:
        """Keeps a part under hivemind's limit on messages even if it is sent as NONE."""
        return max(1 / self._ratio, 1 / 7)

    def __repr__(self) -> str:
        return f"shoestring.hivemind.BudgetedCompression({self._ratio})"


def _serialize(tensor: torch.Tensor, number: int, *more: Any, **named: Any) -> runtime_pb2.Tensor:
    if (kind := _Type.of(number)) is None:
        return serialization.serialize_torch_tensor(tensor, number, *more, **named)
    if not tensor.is_floating_point() or not tensor.isfinite().all():
        return NoCompression().compress(tensor, None)
    flat = tensor.detach().reshape(-1)
    rows = len(flat) // kind.width if kind.width else 0
    pieces = [flat[: rows * kind.width].view(rows, kind.width), flat[rows * kind.width :]]
    return runtime_pb2.Tensor(
        compression=number,
        buffer=shoestring.pack(pieces, max_bytes=flat.nbytes // kind.ratio + _HEADER_BYTES),
        size=tensor.shape,
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
    )


def _deserialize(message: runtime_pb2.Tensor) -> torch.Tensor:
    if _Type.of(message.compression) is None:
        return serialization.deserialize_torch_tensor(message)
    count = math.prod(message.size)
    limit = min(8 * count, 8 << 30)
    pieces = shoestring.unpack(message.buffer, framework="torch", max_decoded_bytes=limit)
    if not isinstance(pieces, list) or not pieces or sum(p.numel() for p in pieces) != count:
        raise CorruptPacket("the packet does not fit the shape of its message")
    flat = torch.cat([piece.reshape(-1) for piece in pieces])
    return flat.view(tuple(message.size)).requires_grad_(message.requires_grad)
