"""Packets as hivemind's messages."""

import math
from typing import NamedTuple

import torch
from hivemind.compression import serialization
from hivemind.proto import runtime_pb2

import shoestring
from shoestring import CorruptPacket

RATIOS, WIDTHS = 1 << 10, 1 << 19
_FIRST_TYPE = RATIOS * WIDTHS
_HEADER_BYTES = 128


class PacketType(NamedTuple):
    """A reply is written from the message's type alone, so the type's number holds the settings.

    A peer without shoestring knows no such number, and refuses the message.
    """

    ratio: int  # 0 for an exact packet
    width: int  # of the tensor's rows, which hivemind has flattened; 0 for a vector

    @classmethod
    def of(cls, message: runtime_pb2.Tensor) -> "PacketType | None":
        """Gives None for any other type."""
        width, ratio = divmod(message.compression - _FIRST_TYPE, RATIOS)
        return cls(ratio, width) if 0 <= width < WIDTHS else None


def write_packet(tensor: torch.Tensor, kind: PacketType) -> runtime_pb2.Tensor:
    """Under a ratio, the tensor must be finite."""
    flat = tensor.detach().reshape(-1)
    rows = len(flat) // kind.width if kind.width else 0
    pieces = [flat[: rows * kind.width].view(rows, kind.width), flat[rows * kind.width :]]
    cap = flat.nbytes // kind.ratio + _HEADER_BYTES if kind.ratio else None
    return runtime_pb2.Tensor(
        compression=_FIRST_TYPE + kind.width * RATIOS + kind.ratio,
        buffer=shoestring.pack(pieces, max_bytes=cap, roles="gradient"),
        size=tensor.shape,
        dtype=str(tensor.dtype).removeprefix("torch."),
        requires_grad=tensor.requires_grad,
    )


def read_message(message: runtime_pb2.Tensor) -> torch.Tensor:
    """Reads packets, and hivemind's own types."""
    if PacketType.of(message) is None:
        return serialization.deserialize_torch_tensor(message)
    count = math.prod(message.size)
    limit = min(8 * count, 8 << 30)
    pieces = shoestring.unpack(message.buffer, framework="torch", max_decoded_bytes=limit)
    if not isinstance(pieces, list) or not pieces or sum(p.numel() for p in pieces) != count:
        raise CorruptPacket("the packet does not fit the shape of its message")
    flat = torch.cat([piece.reshape(-1) for piece in pieces])
    return flat.view(tuple(message.size)).requires_grad_(message.requires_grad)
