"""The head of a named codec's payload: its variant, and which values it has."""

from typing import NamedTuple

from .errors import Unsupported, require

ALL, TOP_K, GIVEN, NONZERO, LIKE = range(5)


class Head(NamedTuple):
    selection: int
    variant: int
    indices: list | None = None
    lender: int | None = None  # the entry that has the indices


def read_head(fields, count):
    """`count` is the number of places among which indices choose."""
    variant, selection = divmod(fields.u8(), 8)
    require(selection <= LIKE, "the selection is known", Unsupported)
    if selection == ALL:
        return Head(selection, variant)
    if selection == LIKE:
        return Head(selection, variant, lender=fields.varint())
    return Head(selection, variant, indices=read_indices(fields, count))


def read_indices(fields, count):
    n = fields.varint()
    overlaps, shift = divmod(fields.u8(), 64)
    require(shift <= 62 and overlaps <= 1, "the shift of indices is at most 62")
    bits = "".join(f"{byte:08b}" for byte in fields.sized())
    indices, position = [], 0
    for _ in range(n):
        zero = bits.find("0", position)
        end = zero + 1 + shift
        require(zero >= 0 and end <= len(bits), "every gap is whole")
        gap = (zero - position << shift) + int(bits[zero:end], 2)
        index = indices[-1] + gap + 1 - overlaps if indices else gap
        require(not indices or index > indices[-1], "indices ascend strictly")
        require(index < count, "an index is within its tensor")
        indices.append(index)
        position = end
    require(bits[position:] == "0" * (-position % 8), "indices are padded with zeros to a byte")
    return indices
