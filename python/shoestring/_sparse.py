"""Sparse tensors as NumPy arrays of values and coordinates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shoestring._errors import Error
from shoestring._views import to_numpy, to_torch


@dataclass(frozen=True, eq=False)
class Sparse:
    """A tensor that is zero except at the positions that it lists.

    It may stand for any array that you pack. It travels exactly under any budget, and is never made
    dense on the way.

    Args:
        values: A vector of the listed elements.
        indices: An int64 matrix with one row of coordinates for each value. The rows may be in any
            order, and come back from a packet in row-major order.
        shape: The shape of the whole tensor.

    Raises:
        Error: The values, indices and shape do not fit each other.

    Examples:
        >>> import numpy as np, shoestring
        >>> sparse = shoestring.Sparse(np.array([7.0]), np.array([[1, 0]]), shape=(2, 2))
        >>> shoestring.unpack(shoestring.pack([sparse]))[0].to_dense()
        array([[0., 0.],
               [7., 0.]])
        >>> sparse.nbytes
        8
        >>> shoestring.Sparse.from_dense(np.array([0, 3, 0, 4])).values
        array([3, 4])
        >>> shoestring.Sparse.from_torch(sparse.to_torch()).indices
        array([[1, 0]])
    """

    values: npt.NDArray[Any]
    indices: npt.NDArray[np.int64]
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        values, indices = to_numpy("values", self.values), to_numpy("indices", self.indices)
        shape = tuple(int(length) for length in self.shape)
        if values.ndim != 1 or indices.shape != (len(values), len(shape)):
            raise Error(
                f"a sparse tensor of shape {shape} needs a vector of values and a row of "
                f"{len(shape)} indices for each, not shapes {values.shape} and {indices.shape}"
            )
        if shape != tuple(self.shape) or min(shape, default=0) < 0 or math.prod(shape) >= 2**62:
            raise Error(f"no tensor can have the shape {self.shape}")
        if indices.size and (
            indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= shape)).any()
        ):
            raise Error(f"a sparse tensor's indices must be whole numbers within its shape {shape}")
        vars(self).update(values=values, indices=indices.astype(np.int64, copy=False), shape=shape)

    @property
    def nbytes(self) -> int:
        """The size of the values alone, which is what a `ratio` counts."""
        return self.values.nbytes

    @classmethod
    def from_dense(cls, array: Any) -> "Sparse":
        """Lists the elements of a dense array that are not zero. A NaN counts as not zero.

        Args:
            array: A NumPy array or a torch tensor.

        Returns:
            The same tensor in sparse form.
        """
        dense = to_numpy("array", array)
        kept = np.asarray(dense != 0)
        return cls(dense[kept], np.argwhere(kept), dense.shape)

    @classmethod
    def from_torch(cls, tensor: Any) -> "Sparse":
        """Converts a sparse torch tensor. Values at the same position are summed, as in torch.

        Args:
            tensor: A sparse tensor of any layout.

        Returns:
            The same tensor, held in NumPy arrays.
        """
        tensor = tensor.detach().cpu().to_sparse_coo().coalesce()
        values, places = to_numpy("values", tensor.values()), tensor.indices().numpy().T
        # Each place of a hybrid tensor holds a dense block.
        block = np.argwhere(np.ones(values.shape[1:], bool))
        indices = np.hstack([places.repeat(len(block), 0), np.tile(block, (len(places), 1))])
        return cls(values.reshape(-1), indices, tuple(tensor.shape))

    def to_dense(self) -> npt.NDArray[Any]:
        """Fills in the zeros.

        Returns:
            A NumPy array of the whole shape.

        Raises:
            Error: A position is listed twice.
        """
        values, positions = flattened(self)
        dense = np.zeros(self.shape, values.dtype)
        dense.reshape(-1)[positions] = values
        return dense

    def to_torch(self) -> Any:
        """Converts it for torch.

        Returns:
            A coalesced `torch.sparse_coo_tensor`.

        Raises:
            Error: A position is listed twice.
        """
        ordered = unflattened(*flattened(self), self.shape)
        values, indices = to_torch(ordered.values.copy()), to_torch(ordered.indices.T.copy())
        import torch

        return torch.sparse_coo_tensor(
            indices, values, self.shape, is_coalesced=True, check_invariants=False
        )


def flattened(sparse: Sparse) -> tuple[npt.NDArray[Any], npt.NDArray[np.uint64]]:
    """Gives the values in row-major order, and their flat positions."""
    positions, values = sparse.indices @ _strides(sparse.shape), sparse.values
    if (np.diff(positions) <= 0).any():
        order = np.argsort(positions)
        positions, values = positions[order], values[order]
        if len(repeats := np.flatnonzero(np.diff(positions) == 0)):
            raise Error(f"a sparse tensor has the index {sparse.indices[order[repeats[0]]]} twice")
    return values, positions.astype(np.uint64)


def unflattened(
    values: npt.NDArray[Any], positions: npt.NDArray[np.uint64], shape: tuple[int, ...]
) -> Sparse:
    """Undoes `flattened`."""
    lengths = np.array(shape, np.int64).clip(1)
    return Sparse(values, positions.astype(np.int64)[:, None] // _strides(shape) % lengths, shape)


def _strides(shape: tuple[int, ...]) -> npt.NDArray[np.int64]:
    return np.array([max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))], np.int64)
