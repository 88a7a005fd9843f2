"""Tensors on their way into files."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from shoestring import _core
from shoestring._checkpoint.regions import Array, Layout, Region
from shoestring._views import storage_dtype


class Source(Protocol):
    """Each tensor is made only when it is asked for. In a list, names are positions."""

    layouts: dict[str, Layout]
    is_list: bool
    written: Callable[[int], object] | None  # may be told the size of each piece that is made

    def read(self, name: str) -> Array:
        """Gives one whole."""

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Puts these tensors' row-major bytes in a file."""


class PacketSource:
    """One part of a packet."""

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
        """Gives one whole."""
        ((*_, data, _),) = self._reader.read(self._indices[name]).export()
        if self.written:
            self.written(len(data))
        return data.view(self.layouts[name].dtype).reshape(self.layouts[name].shape)

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Holds a few tiles at a time."""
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
        """Gives one whole."""
        return self._arrays[name]

    def write(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        """Takes them as they lie."""
        for name, offset in offsets.items():
            _core.write_at(descriptor, self._arrays[name].reshape(-1).view(np.uint8), offset)
