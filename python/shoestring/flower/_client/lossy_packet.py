"""The packet that holds a reply's lossy tensors, and how much it lacks."""

from typing import NamedTuple

from shoestring._numerics import distance
from shoestring.flower._wire.tensors import Tensors


class LossyPacket(NamedTuple):
    """A packet, and the norm of what it lacks over the norm of the node's update."""

    data: bytes
    error: float


def relative_error(tensors: Tensors, decoded: Tensors, base: Tensors) -> float:
    """Gives what `Sender.error` does, for a packet that was made from other values than these."""
    update = distance(tensors, base)
    return distance(tensors, decoded) / update if update else 0.0
