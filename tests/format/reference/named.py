"""Codecs 5 to 14: a selection of values, and a code for each."""

import math

import numpy as np

from .errors import Unsupported, require
from .fields import Fields
from .quantizers import QUANTIZERS, USUAL
from .selections import ALL, GIVEN, LIKE, read_head
from .values import add_steps, finite, level_zero

NAMED = ["sparse", "raw", *QUANTIZERS]


def decode(codec, payload, target, entries):
    """`entries` are the packet's, one of which may lend its indices."""
    fields = Fields(payload)
    if codec == "sparse":
        values = decode_sparse(fields, target.layout)
    else:
        values = decode_selected(codec, fields, target, entries)
    fields.finish()
    return values


def decode_sparse(fields, layout):
    elements = np.zeros(math.prod(layout.shape), layout.dtype)
    head = read_head(fields, len(elements))
    require(head.variant == USUAL, "the variant of sparse is known", Unsupported)
    require(head.selection == GIVEN, "a sparse tensor has selection 2")
    elements[head.indices] = fields.array(layout.dtype, len(head.indices))
    return elements.view(layout.value_type)


def decode_selected(codec, fields, target, entries):
    layout, values = target.layout, target.base.copy()
    head = read_head(fields, layout.count)
    quantizer, highest_variant = QUANTIZERS.get(codec, (None, USUAL))
    require(head.variant <= highest_variant, "the variant is known", Unsupported)
    if quantizer or head.selection != ALL:
        target.require_floats()

    if head.selection == ALL:
        places, row = np.arange(layout.count), layout._replace(shape=layout.shape[-1:]).count
    else:
        places = borrow(entries, head.lender, layout) if head.selection == LIKE else head.indices
        row = len(places)
        if target.nonnegative:
            values = level_zero(values, nonnegative=True)

    if quantizer is None:
        values[places] = fields.array(values.dtype, len(places))
        return values
    with np.errstate(all="ignore"):
        y = finite(quantizer(fields, len(places), head.variant, row))
    if layout.value_type == np.float32 and not target.has_base and not target.nonnegative:
        values[places] = y
    else:
        values[places] = add_steps(target.base[places], y, 1, target.nonnegative)
    return values


def borrow(entries, index, layout):
    require(index < len(entries), "indices are those of an entry")
    lender = entries[index]
    require(lender.codec in NAMED[1:], "a lender's codec is named, and not sparse")
    require(lender.layout.count == layout.count, "a lender has as many values")
    indices = read_head(Fields(lender.payload), layout.count).indices
    require(indices is not None, "a lender has indices of its own")
    return indices
