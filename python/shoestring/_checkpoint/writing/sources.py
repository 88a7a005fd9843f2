"""Tensors on their way into files."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from shoestring import _core
from shoestring._checkpoint.files.regions import Array, Layout, Region
from shoestring._checkpoint.model.shards import find_sharded
from shoestring._views import storage_dtype


class Source(Protocol):
    """Each tensor is made only when it is asked for. In a list, names are positions."""

    layouts: dict[str, Layout]
    is_list: bool
    written: Callable[[int], object] | None  # may be told the size of each piece that is made

    def read(self, name: str) -> Array:
        """Gives one whole tensor."""

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Puts these tensors' row-major bytes in a file."""


class PacketSource:
    """The model or the companions of a packet."""

    def __init__(self, reader: _core.CheckpointReader) -> None:
        self._reader = reader
        self.is_list, items = reader.layouts()
        self.layouts = {
            name: Layout(storage_dtype(dtype), tuple(shape)) for name, dtype, shape in items
        }
        self._indices = {name: index for index, name in enumerate(self.layouts)}
        self.written: Callable[[int], object] | None = None
        self.nbytes = sum(Region(0, *layout).nbytes for layout in self.layouts.values())

    def read(self, name: str) -> Array:
        """Gives one whole tensor."""
        ((*_, data, _),) = self._reader.read(self._indices[name]).export()
        if self.written:
            self.written(len(data))
        return data.view(self.layouts[name].dtype).reshape(self.layouts[name].shape)

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Decodes these tensors straight into the file, a few tiles at a time."""
        indices = [self._indices[name] for name in offsets]
        self._reader.write(descriptor, indices, list(offsets.values()), self.written)


class ArraySource:
    """Dense tensors that the core has made."""

    def __init__(self, tensors: _core.Tensors) -> None:
        self.is_list = tensors.is_list
        self._arrays: dict[str, Array] = {
            str(position) if self.is_list else name: data.view(storage_dtype(dtype)).reshape(shape)
            for position, (name, dtype, shape, data, _) in enumerate(tensors.export())
        }
        self.layouts = {name: Layout(x.dtype, x.shape) for name, x in self._arrays.items()}
        self.written: Callable[[int], object] | None = None

    def read(self, name: str) -> Array:
        """Gives one whole tensor."""
        return self._arrays[name]

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Copies these tensors into the file."""
        for name, offset in offsets.items():
            _core.write_at(descriptor, self._arrays[name].reshape(-1).view(np.uint8), offset)


class JoinedSource:
    """Another source's tensors, each whole. A sharded one is held whole while it is written."""

    def __init__(self, source: Source) -> None:
        self._source, self._sharded = source, find_sharded(source.layouts)
        parts = {own for each in self._sharded.values() for own in each.boxes}
        self.layouts = {
            name: self._sharded[name].layout if name in self._sharded else layout
            for name, layout in source.layouts.items()
            if name in self._sharded or name not in parts
        }
        self.is_list = source.is_list
        self.written: Callable[[int], object] | None = None

    def read(self, name: str) -> Array:
        """Gives one whole tensor."""
        if name not in self._sharded:
            return self._source.read(name)
        (dtype, shape), boxes = self._sharded[name]
        whole = np.zeros(shape, dtype)
        for own, box in boxes.items():
            whole[box.slices] = self._source.read(own)
        return whole

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Puts these tensors' row-major bytes in a file."""
        self._source.write(
            descriptor, {n: at for n, at in offsets.items() if n not in self._sharded}
        )
        for name in offsets.keys() & self._sharded.keys():
            _core.write_at(descriptor, self.read(name).reshape(-1).view(np.uint8), offsets[name])
