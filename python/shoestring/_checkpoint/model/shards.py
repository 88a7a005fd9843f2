"""Tensors that torch.distributed.checkpoint has cut into shards.

A packet holds each shard as a tensor of its own, under a name like "weight@512,0". The one at the
origin has the whole tensor's name. They are joined only for a base that is cut otherwise, and for
those who want the whole model.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from shoestring._checkpoint.files.inputs import spool
from shoestring._checkpoint.files.regions import Array, Layout, Region, fill

_SHARD = re.compile(r"(.*)@([0-9]{1,18}(?:,[0-9]{1,18})*)", re.DOTALL)


class Box(NamedTuple):
    """Where a shard lies in its tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects the shard from the whole tensor."""
        return tuple(slice(at, at + length) for at, length in zip(*self, strict=True))


class Sharded(NamedTuple):
    """A whole tensor, and its shards by their names."""

    layout: Layout
    boxes: dict[str, Box]


def find_sharded(layouts: Mapping[str, Layout]) -> dict[str, Sharded]:
    """Gives the tensors of several shards, of which none is missing."""
    groups: dict[str, dict[str, Box]] = defaultdict(dict)
    for name, (_, shape) in layouts.items():
        if (match := _SHARD.fullmatch(name)) and match[1] in layouts:
            groups[match[1]][name] = Box(tuple(map(int, match[2].split(","))), shape)
    found = {}
    for name, others in groups.items():
        dtype, shape = layouts[name]
        boxes = {name: Box((0,) * len(shape), shape), **others}
        is_alike = all(
            layouts[own].dtype == dtype and len(box.offsets) == len(box.shape) == len(shape)
            for own, box in boxes.items()
        )
        if is_alike:
            axes = zip(*(box.slices for box in boxes.values()), strict=True)
            whole = tuple(max(part.stop for part in axis) for axis in axes)
            if math.prod(whole) == sum(math.prod(box.shape) for box in boxes.values()) > 0:
                found[name] = Sharded(Layout(dtype, whole), boxes)
    return found


def layouts_of(arrays: Mapping[str, Array]) -> dict[str, Layout]:
    """Gives each one's dtype and shape."""
    return {name: Layout(array.dtype, array.shape) for name, array in arrays.items()}


def joined(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Gives whole tensors. Those that were sharded lie in a temporary file."""
    sharded = find_sharded(layouts_of(arrays))
    regions, end = {}, 0
    for name, (layout, _) in sharded.items():
        regions[name] = Region(end, *layout)
        end = -(-regions[name].end // 64) * 64

    def write(file: BinaryIO) -> None:
        file.truncate(end)
        pieces = ((name, *item) for name, each in sharded.items() for item in each.boxes.items())
        fill(file, ((_within(regions[name], box), arrays[own]) for name, own, box in pieces))

    data = spool(write) if sharded else None
    parts = {own for each in sharded.values() for own in each.boxes}
    return {
        name: regions[name].view(data) if name in sharded else array
        for name, array in arrays.items()
        if name in sharded or name not in parts
    }


def _within(whole: Region, box: Box) -> Region:
    size, shape = whole.dtype.itemsize, whole.shape
    strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    start = sum(at * stride for at, stride in zip(box.offsets, strides, strict=True))
    return Region.strided(whole.offset + start, whole.dtype, box.shape, strides)
