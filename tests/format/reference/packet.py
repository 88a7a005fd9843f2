"""A packet's header and entries."""

import dataclasses
from typing import NamedTuple

import numpy as np

from . import auto, lossless, lowrank, named, relative
from .errors import Unsupported, WrongBase, require
from .fields import Fields, role_name, tensor_name
from .tensors import Layout, fingerprint, layout_hash, slots, values_of
from .values import Target

TILED = {"lossless": lossless, "auto": auto, "relative": relative, "lowrank": lowrank}
CODECS = ["tied", *TILED, *named.NAMED]
HAS_BASE, IS_LIST, HAS_MANIFEST = 1, 2, 4


@dataclasses.dataclass
class Entry:
    """One with a slot has no name, layout or base until `bind` gives it the slot's."""

    slot: int | None = None
    name: str | None = None
    layout: Layout | None = None
    base: np.ndarray | None = None
    codec: str = ""
    nonnegative: bool = False
    role: str = ""
    payload: bytes = b""
    tie: int | None = None


class Packet(NamedTuple):
    is_list: bool
    base_hashes: tuple | None  # the fingerprint and the layout hash
    extras: dict
    manifest: bytes | None
    entries: list


def unpack(data, base=None):
    packet = bind(read_packet(data), base)
    arrays = [decode(entry, packet.entries) for entry in packet.entries]
    if packet.is_list:
        return arrays
    return {entry.name: array for entry, array in zip(packet.entries, arrays, strict=True)}


def read_packet(data):
    """Reads what needs no base, and leaves the payloads as they are."""
    fields = Fields.unsealed(data, b"SHOE")
    flags = fields.u8()
    require(flags < 8, "the flags are known", Unsupported)
    base_hashes = (fields.unsigned(8), fields.unsigned(2)) if flags & HAS_BASE else None
    extras = fields.extras()
    manifest = fields.sized() if flags & HAS_MANIFEST else None
    names, entries = [b"", b""], []
    for position in range(fields.entry_count()):
        if base_hashes and (number := fields.varint()):
            entry = Entry(slot=number - 1)
        else:
            name = str(position) if flags & IS_LIST else read_name(fields, names)
            entry = Entry(name=name, layout=fields.layout())
        read_coding(fields, entry, position)
        entries.append(entry)
    fields.finish()
    return Packet(bool(flags & IS_LIST), base_hashes, extras, manifest, entries)


def read_name(fields, names):
    """Adds it to `names`, those that were spelled out so far."""
    second_last, last = names[-2:]
    a, b = fields.u8(), fields.u8()
    require(a <= len(last) and b <= len(second_last), "a name borrows bytes that are there")
    names.append(last[:a] + fields.sized() + second_last[len(second_last) - b :])
    return tensor_name(names[-1])


def read_coding(fields, entry, position):
    number, rest = divmod(fields.varint(), 16)
    require(number < len(CODECS), "the codec is known", Unsupported)
    entry.codec, entry.nonnegative, entry.role = CODECS[number], rest >= 8, role_name(rest % 8)
    if entry.codec == "tied":
        entry.tie = fields.varint()
        require(entry.tie < position, "a tie is to an earlier entry")
    else:
        entry.payload = fields.sized()


def bind(packet, base):
    """Fills in what the entries take from their slots."""
    if packet.base_hashes:
        require(base is not None, "a base is given", WrongBase)
        hashes = fingerprint(base), layout_hash(base)
        require(packet.base_hashes == hashes, "the base is the packet's", WrongBase)
        require(packet.is_list == isinstance(base, list), "a packet is a list if its base is")
        base_slots = slots(base)
        for entry in packet.entries:
            if entry.slot is not None:
                require(entry.slot < len(base_slots), "a slot is one of the base's")
                entry.name, entry.base = base_slots[entry.slot]
                entry.layout = Layout.of(entry.base)
    names = {entry.name for entry in packet.entries}
    require(len(names) == len(packet.entries), "no name comes twice")
    return packet


def decode(entry, entries):
    source = entry
    while source.codec == "tied":
        source = entries[source.tie]
        require(source.layout == entry.layout, "tied entries have one layout")
        require(source.codec != "sparse", "nothing is tied to a sparse entry")
    has_base = entry.base is not None
    zeros = np.zeros(entry.layout.count, entry.layout.value_type)
    base = values_of(entry.base) if has_base else zeros
    target = Target(entry.layout, base, has_base, entry.nonnegative)
    if source.codec in TILED:
        values = TILED[source.codec].decode(source.payload, target)
    else:
        values = named.decode(source.codec, source.payload, target, entries)
    return entry.layout.tensor(values)
