"""A node's trained model on the server, where it stays packed until a strategy reads it."""

import numpy as np
from flwr.common import Array

import shoestring
from shoestring import CorruptPacket, Error, Sparse, WrongBase
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.headers import UplinkHeader
from shoestring.flower._wire.model_arrays import Item
from shoestring.flower._wire.records import to_array
from shoestring.flower._wire.tensors import Tensors, check_finite
from shoestring.flower._wire.whole_items import unpack_whole

# The items that travel whole may decode to this many bytes, however small they and the model are.
_MIN_DECODE_LIMIT = 64 << 20


class PackedReply:
    """One node's reply, checked but for its lossy values. `PacketMean.add` checks those.

    Args:
        header: The reply's header.
        data: Its packets.
        base: What the node was sent.
        has_budget: Whether the run has any budget. If not, the reply stays just as the node gave
            it, with its own order of keys and with any NaN.

    Attributes:
        keys: The keys of the decoded record.
        shapes: The shapes of its dense tensors.
        is_plain: Whether each array of that record is one dense tensor, of the same name.

    Raises:
        Error: The reply cannot be used.
    """

    def __init__(
        self, header: UplinkHeader, data: bytes, base: UplinkBase, has_budget: bool
    ) -> None:
        self.base, self.layout = base, base.read_layout(header)
        self._header, self._data = header, data
        lossy_packet, exact_packet, whole_packet = header.split_packets(data)
        exact_base = self.layout.exact_base(base.sent)
        _check_entries(lossy_packet, base.lossy_base(self.layout))
        _check_entries(exact_packet, exact_base)
        whole = self._unpack_whole(whole_packet)
        for name, item in {**_unpack(exact_packet, exact_base), **whole}.items():
            values = item.values if isinstance(item, Sparse) else item
            if has_budget and isinstance(values, np.ndarray):
                check_finite(name, values, base.sent.get(name))

        model = header.assemble_model({name: base.sent[name] for name in self.layout.dtypes}, whole)
        if len(model.items) != len(self.layout.dtypes) + len(whole):
            raise CorruptPacket("the header leaves out some of the packets' tensors")
        self.keys = model.record_keys
        self.shapes = tuple(self.layout.shapes.get(n, v.shape) for n, v in model.tensors.items())
        self.is_plain = bool(self.keys) and self.keys == list(model.tensors)
        # Several of Flower's strategies pair a reply's arrays with the model's by position.
        if has_budget and self.is_plain and base.model.keys() == set(self.keys):
            self.keys = list(base.model)

    @property
    def lossy_packet(self) -> bytes:
        """The packet that holds the lossy tensors."""
        return self._data[: self._header.sizes[0]]

    def decode(self, *, exact_only: bool = False) -> dict[str, Array]:
        """Gives the arrays that the strategy is to see. A plain reply can omit its lossy ones."""
        base, layout = self.base, self.layout
        _, exact_packet, whole_packet = self._header.split_packets(self._data)
        matched = _unpack(exact_packet, layout.exact_base(base.sent))
        if layout.lossy and not exact_only:
            matched |= self._unpack_lossy()
        matched, whole = base.rebase(matched, layout), self._unpack_whole(whole_packet)
        if not self.is_plain:
            in_order = {name: matched[name] for name in layout.dtypes}
            return self._header.assemble_model(in_order, whole).to_arrays()
        return {
            key: to_array(matched.pop(key) if key in matched else np.asarray(whole.pop(key)))
            for key in self.list_keys(exact_only=exact_only)
        }

    def list_keys(self, *, exact_only: bool = False) -> list[str]:
        """Gives the keys of what `decode` gives, without decoding anything."""
        return [key for key in self.keys if not (exact_only and key in self.layout.lossy)]

    def _unpack_lossy(self) -> Tensors:
        return shoestring.unpack(self.lossy_packet, self.base.lossy_base(self.layout))

    def _unpack_whole(self, packet: bytes) -> dict[str, Item]:
        model_bytes = sum(values.nbytes for values in self.base.sent.values())
        return unpack_whole(packet, _MIN_DECODE_LIMIT + 8 * (model_bytes + len(packet)))


def _unpack(packet: bytes, base: Tensors) -> Tensors:
    return shoestring.unpack(packet, base) if base else {}


def _check_entries(packet: bytes, base: Tensors) -> None:
    """Raises unless the packet holds a dense difference from each tensor of the base, no more."""
    if not packet and not base:
        return
    info = shoestring.inspect(packet)
    are_differences = all(e.name is None and e.codec != "sparse" for e in info.entries)
    if are_differences and info.base_fingerprint and len(info.entries) == len(base):
        return  # Decoding checks the base. Doing that here too would hash it for every reply.
    info = shoestring.inspect(packet, base)
    if info.base_fingerprint is None:
        raise WrongBase("the packet is not a difference from the server's model")
    for entry in info.entries:
        start = base.get(str(entry.name))
        fits = start is not None and (start.dtype.name, start.shape) == (entry.dtype, entry.shape)
        if not fits or entry.codec == "sparse":
            raise Error(f"tensor {entry.name!r} is not a difference from the server's model")
    if len(info.entries) != len(base):
        raise CorruptPacket("the header does not fit its packets")
