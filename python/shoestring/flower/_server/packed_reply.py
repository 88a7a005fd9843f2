"""Nodes' updates on the server. They stay packets until a strategy reads them."""

from collections.abc import Collection

import numpy as np
from flwr.common import Array

import shoestring
from shoestring import CorruptPacket, Error, Sparse, WrongBase
from shoestring.flower._server.buffers import check_finite
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.model_arrays import Item, unpack_exactly
from shoestring.flower._wire.records import Tensors, to_array

_EXACT_ROOM = 64 << 20  # bytes that a reply may decode to, however small it and the model are


class PackedReply:
    """One node's reply. Raises `Error` if it cannot be used, but leaves its lossy values unchecked.

    Args:
        has_budget: Whether the run has any budget. If not, the reply is just as the node gave it.

    Attributes:
        keys: Of `arrays()`.
        is_plain: Whether each of those arrays is one tensor, of the same name.
    """

    def __init__(
        self, note: UplinkHeader, data: bytes, offer: UplinkBase, has_budget: bool
    ) -> None:
        self.offer, self.layout = offer, offer.layout(note)
        self._note, self._data = note, data
        lossy, exact, rest = note.split(data)
        exact_base = self.layout.exact_base(offer.sent)
        _check_entries(lossy, offer.lossy_base(self.layout))
        _check_entries(exact, exact_base)
        others = self._unpack_rest(rest)
        for name, item in {**_unpack(exact, exact_base), **others}.items():
            values = item.values if isinstance(item, Sparse) else item
            if has_budget and isinstance(values, np.ndarray):
                check_finite(name, values, offer.sent.get(name))

        cargo = note.cargo({name: offer.sent[name] for name in self.layout.dtypes}, others)
        if len(cargo.items) != len(self.layout.dtypes) + len(others):
            raise CorruptPacket("the note leaves out some of the packets' tensors")
        self.keys = cargo.keys()
        self.is_plain = bool(self.keys) and self.keys == list(cargo.tensors)
        # Several of Flower's strategies pair a reply's arrays with the model's by position.
        if has_budget and self.is_plain and offer.model.keys() == set(self.keys):
            self.keys = list(offer.model)

    @property
    def packet(self) -> bytes:
        """The one with the lossy tensors."""
        return self._data[: self._note.sizes[0]]

    def arrays(self) -> dict[str, Array]:
        """Decodes the reply."""
        return self.arrays_without(())

    def arrays_without(self, averaged: Collection[str]) -> dict[str, Array]:
        """Decodes the reply. `averaged` is empty, or all the lossy tensors of a plain reply."""
        offer, layout = self.offer, self.layout
        lossy, exact, rest = self._note.split(self._data)
        twins = _unpack(exact, layout.exact_base(offer.sent))
        if not averaged:
            twins |= _unpack(lossy, offer.lossy_base(layout))
        twins, others = offer.settle(twins, layout), self._unpack_rest(rest)
        if not self.is_plain:
            return self._note.cargo({name: twins[name] for name in layout.dtypes}, others).arrays()
        return {
            key: to_array(twins.pop(key) if key in twins else np.asarray(others.pop(key)))
            for key in self.keys
            if key not in averaged
        }

    def _unpack_rest(self, packet: bytes) -> dict[str, Item]:
        model = sum(values.nbytes for values in self.offer.sent.values())
        return unpack_exactly(packet, _EXACT_ROOM + 8 * (model + len(packet)))


def _unpack(packet: bytes, base: Tensors) -> Tensors:
    return shoestring.unpack(packet, base) if base else {}


def _check_entries(packet: bytes, base: Tensors) -> None:
    if not packet and not base:
        return
    info = shoestring.inspect(packet, base)
    if info.base_fingerprint is None:
        raise WrongBase("the packet is not a difference from the server's model")
    for entry in info.entries:
        twin = base.get(str(entry.name))
        fits = twin is not None and (twin.dtype.name, twin.shape) == (entry.dtype, entry.shape)
        if not fits or entry.codec == "sparse":
            raise Error(f"tensor {entry.name!r} is not a difference from the server's model")
    if len(info.entries) != len(base):
        raise CorruptPacket("the note does not fit its packets")
