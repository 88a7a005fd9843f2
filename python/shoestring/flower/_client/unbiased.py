"""Packing for a node that keeps no residual."""

from typing import Any

import shoestring
from shoestring._numerics import distance
from shoestring.flower._client.lossy_packet import LossyPacket, is_statistic, relative_error
from shoestring.flower._wire.tensors import Tensors, Values, is_finite

_MAX_GAIN = 1.5  # More takes bytes from the tensors that had enough, and trained no better.
_LEAST_ERROR = 0.1  # below which a packet carries 99% of its update


def pack_unbiased(tensors: Tensors, base: Tensors, **options: Any) -> LossyPacket:
    """Packs so that each tensor decodes to about its whole length along the true update.

    The packet with the least error is shorter than that, for every node alike, so the mean would
    be short too. What is left of the errors differs from node to node, and cancels in the mean.
    `options` go to `pack`.
    """
    roles, packet = options["roles"], shoestring.pack(tensors, base, **options)
    decoded = shoestring.unpack(packet, base)
    if (error := relative_error(tensors, decoded, base, roles)) < _LEAST_ERROR:
        return LossyPacket(packet, error)
    longer = {
        name: _lengthen(values, base[name], decoded.pop(name))
        for name, values in tensors.items()
        if not is_statistic(name, values, roles) and values.real.min() < 0
    }
    packet = shoestring.pack(tensors | longer, base, **options)
    del longer
    decoded = shoestring.unpack(packet, base)
    return LossyPacket(packet, relative_error(tensors, decoded, base, roles))


def _lengthen(values: Values, start: Values, decoded: Values) -> Values:
    if not (update := distance([values], [start])):
        return values
    sent, error = distance([decoded], [start]) / update, distance([decoded], [values]) / update
    carried = (1 + sent**2 - error**2) / 2  # the projection on the update, as a share of it
    longer: Values = start + (values - start) / min(max(carried, 1 / _MAX_GAIN), 1)
    return longer if is_finite(longer) else values
