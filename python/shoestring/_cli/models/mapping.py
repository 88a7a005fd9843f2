"""Keeping bytes in files rather than in memory."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from shoestring._cli.models.model import Array, Layout

_ALLOWANCE = 32 << 20
_ALIGNMENT = 64


def map_file(path: Path) -> npt.NDArray[np.uint8]:
    """Views a file's bytes. A pipe's are read."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return np.frombuffer(file.read(), np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def bytes_of(array: Array) -> Any:
    """Views or else copies the values in row-major order, whatever their dtype."""
    return array.reshape(-1).view(np.uint8).data


def array_at(data: npt.NDArray[np.uint8], offset: int, layout: Layout) -> Array:
    """The inverse of `bytes_of`."""
    nbytes = math.prod(layout.shape) * layout.dtype.itemsize
    return data[offset : offset + nbytes].view(layout.dtype).reshape(layout.shape)


def spool(arrays: Iterable[tuple[str, Array]], folder: Path | None) -> dict[str, Array]:
    """Gathers arrays one by one, and moves all but the first few into a file with no name."""
    gathered: dict[str, Any] = {}
    spilled: dict[str, tuple[int, Layout]] = {}
    room = _ALLOWANCE
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, array in arrays:
            if array.nbytes <= room:
                room -= array.nbytes
                gathered[name] = array
            else:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                gathered[name], spilled[name] = (
                    None,
                    (file.tell(), Layout(array.dtype, array.shape)),
                )
                file.write(bytes_of(array))
        if not spilled:
            return gathered
        file.flush()
        data = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    return gathered | {name: array_at(data, *place) for name, place in spilled.items()}
