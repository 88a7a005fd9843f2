"""The packet that holds a reply's lossy tensors, and how much it lacks."""

from collections.abc import Mapping
from typing import NamedTuple

from shoestring._numerics import distance
from shoestring.flower._wire.tensors import Tensors, Values


class LossyPacket(NamedTuple):
    """A packet, and the norm of what it lacks over the norm of the node's update."""

    data: bytes
    error: float


def is_statistic(name: str, values: Values, roles: Mapping[str, str]) -> bool:
    """Whether the core takes the tensor for a running statistic, and so keeps no residual of it."""
    return roles.get(name) == "buffer" and values.ndim <= 1


def relative_error(
    tensors: Tensors, decoded: Tensors, base: Tensors, roles: Mapping[str, str]
) -> float:
    """Gives what `Sender.error` does, for a packet that was made from other values than these."""
    counted = {name: v for name, v in tensors.items() if not is_statistic(name, v, roles)}
    update = distance(counted, base)
    return distance(counted, decoded) / update if update else 0.0
