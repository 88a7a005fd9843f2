"""Weight sync through a folder as it is usually written, with XOR and zstd."""

import os
import pickle
from pathlib import Path

import numpy as np
import torch
import zstandard

from rivals import lossless
from shoestring._demo.network import Weights
from shoestring._views import to_numpy

Tensors = dict[str, torch.Tensor]


def as_arrays(tensors: Tensors) -> Weights:
    """Shares their memory."""
    return {name: to_numpy(name, tensor) for name, tensor in tensors.items()}


def index_bytes(new: Weights, old: Weights) -> int:
    """Gives the size of the changed values and their int32 indices, each under zstd -19."""
    compress, nbytes = zstandard.ZstdCompressor(19).compress, 0
    for name, array in new.items():
        values = array.reshape(-1).view(np.uint16)
        indices = np.flatnonzero(values != old[name].reshape(-1).view(np.uint16))
        nbytes += len(compress(indices.astype(np.int32).data)) + len(compress(values[indices].data))
    return nbytes


class XorPublisher:
    """It casts into one of two copies that take turns, so that it allocates none."""

    def __init__(self, model: Tensors, path: Path) -> None:
        self._old = {name: x.to(torch.bfloat16, copy=True) for name, x in model.items()}
        self._new = {name: x.clone() for name, x in self._old.items()}
        self._path = path

    def publish(self, model: Tensors) -> None:
        """Writes the patch to the disk."""
        for name, tensor in model.items():
            self._new[name].copy_(tensor)
        patch = lossless.make_patch(as_arrays(self._new), as_arrays(self._old), 1)
        with self._path.open("wb") as file:
            pickle.dump(patch, file)
            file.flush()
            os.fsync(file.fileno())
        self._old, self._new = self._new, self._old


def apply_file(path: Path, model: Tensors) -> None:
    """Takes what an XorPublisher has written."""
    lossless.apply_patch(pickle.loads(path.read_bytes()), as_arrays(model))
