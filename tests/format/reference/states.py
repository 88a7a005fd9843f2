"""Saved `Sender` and `Publisher` states."""

import dataclasses
from typing import NamedTuple

import numpy as np

from . import lossless
from .errors import Unsupported, require
from .fields import Fields, tensor_name
from .options import Options, read_options
from .packet import decode, read_packet
from .tensors import Layout, is_float, values_of
from .tiles import grid, join
from .values import Target

ERROR_FEEDBACK, IS_LIST, SHARES_VALUES, CASTS = 1, 2, 8, 16


class Residual(NamedTuple):
    layout: Layout  # the tensor's own
    has_had_negatives: bool
    data: bytes

    @property
    def dtype(self):
        return np.dtype(np.float64 if self.layout.value_type == np.float64 else np.float32)

    @property
    def values(self):
        """A vector, of zeros if none are stored."""
        if self.data:
            return np.frombuffer(self.data, self.dtype)
        return np.zeros(self.layout.count, self.dtype)


class Sender(NamedTuple):
    options: Options
    receipts: list  # of a checksum and, for each entry, its residual's index and its tiles
    residuals: dict


class Publisher(NamedTuple):
    error_feedback: bool
    history: int
    extras: dict
    sender: Sender
    replica: dict | list
    ties: list
    patches: list


def load_sender(data):
    fields = Fields.unsealed(data, b"SHOS")
    options, receipts = read_options(fields), fields.sized()
    count = fields.entry_count()
    residuals = {tensor_name(fields.sized()): read_residual(fields) for _ in range(count)}
    require(len(residuals) == count, "the names of residuals are distinct")
    if rest := fields.rest():
        share_residuals(Fields(rest), residuals)
    return Sender(options, read_receipts(Fields(receipts), list(residuals.values())), residuals)


def share_residuals(fields, residuals):
    names = list(residuals)
    pairs = fields.repeated(lambda: (fields.varint(), fields.varint()))
    require(pairs, "a list of shared residuals is not empty")
    for index, holder in pairs:
        require(holder < index < len(names), "a residual shares an earlier one")
        own, other = residuals[names[index]], residuals[names[holder]]
        require(own.layout == other.layout and not own.data, "a residual shares one like it")
        residuals[names[index]] = own._replace(data=other.data)
    fields.finish()


def read_residual(fields):
    residual = Residual(fields.layout(), bool(fields.u8()), fields.sized())
    if residual.data:
        size = residual.layout.count * residual.dtype.itemsize
        require(is_float(residual.layout.value_type), "integers have no residual")
        require(len(residual.data) == size, "a residual has all values or none")
        require(np.isfinite(residual.values).all(), "a residual is finite")
    return residual


def read_receipts(fields, residuals):
    def entry():
        index, tiles = fields.varint(), fields.repeated(fields.sized)
        require(index < len(residuals), "a receipt is of a residual")
        count = grid(residuals[index].layout).tile_count
        require(len(tiles) in (0, count), "a receipt has all tiles or none")
        return index, tiles

    receipts = fields.repeated(lambda: (fields.unsigned(8), fields.repeated(entry)))
    fields.finish()
    return receipts


def reclaim(sender, data):
    """The values that a packet gives back to each residual."""
    packet, residuals = read_packet(data), list(sender.residuals.items())
    receipt = dict(sender.receipts)[int.from_bytes(data[-8:], "little")]
    names = [residuals[index][0] for index, _ in receipt]
    entries = [
        dataclasses.replace(entry, layout=sender.residuals[name].layout)
        for entry, name in zip(packet.entries, names, strict=True)
    ]
    given = {}
    for entry, name, (_, tiles) in zip(entries, names, receipt, strict=True):
        layout = entry.layout
        is_statistic = entry.role == "buffer" and len(layout.shape) <= 1
        if not is_float(layout.value_type) or entry.codec == "sparse" or is_statistic:
            continue
        if tiles:
            zeros = np.zeros(layout.count, sender.residuals[name].dtype)
            given[name] = lossless.decode(join(tiles), Target(layout, zeros, False, False))
        else:
            given[name] = values_of(decode(entry, entries))
    return given


def load_publisher(data):
    fields = Fields.unsealed(data, b"SHOP")
    flags = fields.u8()
    known = ERROR_FEEDBACK | IS_LIST | SHARES_VALUES | CASTS
    require(not flags & ~known, "the flags are known", Unsupported)
    history, extras, sender = fields.varint(), fields.extras(), load_sender(fields.sized())
    layouts = [residual.layout for residual in sender.residuals.values()]

    def read_earlier(index):
        tie = fields.varint()
        require(tie <= index, "a tie is to an earlier tensor")
        require(layouts[tie] == layouts[index], "tied tensors have one layout")
        return tie

    arrays = []
    for index, layout in enumerate(layouts):
        first = read_earlier(index) if flags & SHARES_VALUES else index
        is_held = first == index
        arrays.append(
            layout.tensor(fields.array(np.uint8, layout.nbytes)) if is_held else arrays[first]
        )
    ties = [read_earlier(index) for index in range(len(layouts))]
    patches = fields.repeated(fields.sized)
    require(all(read_packet(patch).base_hashes for patch in patches), "a patch has a base")
    fields.finish()
    replica = arrays if flags & IS_LIST else dict(zip(sender.residuals, arrays, strict=True))
    return Publisher(bool(flags & ERROR_FEEDBACK), history, extras, sender, replica, ties, patches)
