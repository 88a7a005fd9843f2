"""A payload's last packet: the items that have no base, and so travel whole and exactly."""

import json
from collections.abc import Mapping

import numpy as np
from flwr.common import Array

import shoestring
from shoestring import Error
from shoestring.flower._wire.model_arrays import Item
from shoestring.flower._wire.records import make_array


def pack_whole(items: Mapping[str, Item]) -> bytes:
    """Packs the items, or gives no bytes if there are none.

    An `Array` that is not a tensor travels as its bytes, with its other fields in an extra.
    """
    if not items:
        return b""
    opaque = {name: item for name, item in items.items() if isinstance(item, Array)}
    contents = {name: np.frombuffer(array.data, np.uint8) for name, array in opaque.items()}
    labels = {name: json.dumps([a.dtype, list(a.shape), a.stype]) for name, a in opaque.items()}
    return shoestring.pack({**items, **contents}, extras=labels)


def unpack_whole(packet: bytes, max_decoded_bytes: int | None = None) -> dict[str, Item]:
    """Gives the items of an untrusted packet, by name."""
    if not packet:
        return {}
    items: dict[str, Item] = shoestring.unpack(packet, max_decoded_bytes=max_decoded_bytes)
    try:
        for name, label in shoestring.inspect(packet).extras.items():
            dtype, shape, stype = json.loads(label)
            items[name] = make_array(dtype, shape, stype, np.asarray(items[name]).tobytes())
        return dict(items.items())  # This raises if the packet held a list.
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Error("the packet of exact arrays is not as shoestring.flower writes it") from None
