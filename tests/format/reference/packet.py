"""A packet's header and entries."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from . import auto, lossless, lowrank, named, relative
from .domains import decode_in_domain
from .errors import Unsupported, WrongBase, require
from .fields import Fields, role_name, tensor_name
from .tensors import Layout, fingerprint, layout_hash, slots, values_of
from .values import Target

TILED = {"lossless": lossless, "auto": auto, "relative": relative, "lowrank": lowrank}
CODECS = ["tied", *TILED, *named.NAMED]
HAS_BASE, IS_LIST, HAS_MANIFEST, HAS_TIES, HAS_FEATURES, HAS_OUTLINE = 1, 2, 4, 16, 32, 128
CHECKPOINT, HAS_RESULT = 64, 72
OWN_NAME, RESIZED, RIM, IGNORES_BASE, LOGARITHMIC = 1, 2, 4, 8, 16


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
    size: int = 0  # of the payload
    tie: int | None = None
    features: int = 0
    log_offset: int | None = None
    whole: Layout | None = None  # if it is resized, and then `layout` is the part in common


class Packet(NamedTuple):
    is_list: bool
    base_hashes: tuple | None  # the fingerprint and the layout hash
    extras: dict
    manifest: bytes | None
    entries: list


def unpack(data, base=None):
    return tensors_of(bind(read_packet(data), base))


def tensors_of(packet):
    arrays = {}
    for entry in packet.entries:
        values = decode(entry, packet.entries)
        if entry.features & RIM:
            whole, outside = arrays[entry.name]
            whole[outside] = values
        elif entry.whole:
            whole = np.zeros(entry.whole.shape, entry.whole.dtype)
            outside = np.ones(entry.whole.shape, bool)
            whole[corner(values.shape)], outside[corner(values.shape)] = values, False
            arrays[entry.name] = whole, outside
        else:
            arrays[entry.name] = values, None
    found = {name: array for name, (array, _) in arrays.items()}
    return list(found.values()) if packet.is_list else found


def corner(shape):
    return (*map(slice, shape), ...)


def read_packet(data):
    """Reads what needs no base, and leaves the payloads as they are."""
    return read_parts(data)[0]


def read_parts(data):
    """Gives the model, and for a checkpoint its companions and its blobs' sizes and frames."""
    fields = Fields.unsealed(data, b"SHOE")
    if (flags := fields.u8()) != CHECKPOINT:
        packet = read_section(fields, flags, is_in_checkpoint=False)
        fields.finish()
        return packet, None, []
    body = fields.rest()
    require(len(body) >= 8, "a checkpoint ends with the size of its heap")
    table = Fields(body[:-8])
    heap = Fields(table.take(int.from_bytes(body[-8:], "little")))
    model, companions = (read_section(table, table.u8(), is_in_checkpoint=True) for _ in "12")
    blobs = table.repeated(lambda: (table.varint(), heap.take(table.varint())))
    table.finish()
    for entry in sorted(model.entries + companions.entries, key=lambda entry: entry.features >> 5):
        entry.payload = heap.take(entry.size)
    heap.finish()
    return model, companions, blobs


def read_section(fields, flags, is_in_checkpoint):
    require(flags & HAS_RESULT in (0, HAS_RESULT), "the flags are known", Unsupported)
    if flags & HAS_RESULT:
        fields.unsigned(8)
    base_hashes = (fields.unsigned(8), fields.unsigned(2)) if flags & HAS_BASE else None
    require(base_hashes or not flags & (HAS_TIES | HAS_OUTLINE), "only a base is described")
    names = [b"", b""]
    for _ in range(fields.varint() if flags & HAS_TIES else 0):
        require(len(fields.repeated(lambda: read_name(fields, names))) > 1, "a tie has two names")
    for _ in range(fields.entry_count() if flags & HAS_OUTLINE else 0):
        read_name(fields, names), fields.layout(), fields.unsigned(2)
    extras = fields.extras()
    manifest = fields.sized() if flags & HAS_MANIFEST else None

    names, entries = [b"", b""], []
    for position in range(fields.entry_count()):
        features = fields.u8() if flags & HAS_FEATURES else 0
        is_known = is_in_checkpoint or not features & ~(OWN_NAME | IGNORES_BASE | LOGARITHMIC)
        require(is_known, "the features are known", Unsupported)
        entry = read_identity(fields, flags, features, names, entries)
        read_coding(fields, entry, position)
        if not is_in_checkpoint:
            entry.payload = fields.take(entry.size)
        entries.append(entry)
    return Packet(bool(flags & IS_LIST), base_hashes, extras, manifest, entries)


def read_identity(fields, flags, features, names, earlier):
    entry = Entry(features=features)
    if flags & HAS_BASE and not features & RIM and (number := fields.varint()):
        entry.slot = number - 1
    has_slot = entry.slot is not None
    require(has_slot or not features & (OWN_NAME | RESIZED), "only a twin is differed from")
    require(not (features & OWN_NAME and flags & IS_LIST), "a list has no names")
    if features & RIM:
        require(earlier and earlier[-1].whole, "a rim follows a resized entry")
    else:
        if flags & IS_LIST and not has_slot:
            entry.name = str(sum(not each.features & RIM for each in earlier))
        elif features & OWN_NAME or not has_slot:
            entry.name = read_name(fields, names)
        if features & RESIZED or not has_slot:
            entry.layout = fields.layout()
        entry.whole = entry.layout if features & RESIZED else None
    if features & LOGARITHMIC:
        entry.log_offset = int.from_bytes(fields.take(2), "little", signed=True)
    return entry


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
        entry.size = fields.varint()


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
                bind_twin(entry, *base_slots[entry.slot])
        for entry, after in zip(packet.entries, [*packet.entries[1:], Entry()], strict=False):
            rim = math.prod(entry.whole.shape) - entry.base.size if entry.whole else 0
            require(bool(after.features & RIM) == bool(rim), "what has grown has a rim")
            if rim:
                after.name, after.layout = entry.name, Layout(entry.layout.dtype, (rim,))
    names = [entry.name for entry in packet.entries if not entry.features & RIM]
    require(len(set(names)) == len(names), "no name comes twice")
    return packet


def bind_twin(entry, name, twin):
    if entry.whole:
        is_like = (entry.whole.dtype, len(entry.whole.shape)) == (twin.dtype, twin.ndim)
        require(is_like, "a resized entry has its twin's dtype and axes")
        twin = twin[corner(entry.whole.shape)]
    entry.name = entry.name if entry.features & OWN_NAME else name
    entry.base, entry.layout = twin, Layout.of(twin)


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
    is_cut = entry.features & (RESIZED | RIM)
    require(not is_cut or source.codec != "sparse", "a sparse entry is not resized")
    takes_logarithms = source.codec in ("auto", "lowrank")
    require(takes_logarithms or source.log_offset is None, "logarithms go through auto")

    def decode_values(target):
        if source.codec in TILED:
            return TILED[source.codec].decode(source.payload, target)
        return named.decode(source.codec, source.payload, target, entries)

    ignores_base = source.features & IGNORES_BASE
    return entry.layout.tensor(
        decode_in_domain(decode_values, target, ignores_base, source.log_offset)
    )
