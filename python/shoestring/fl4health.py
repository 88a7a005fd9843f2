"""FL4Health's five parameter packers, with its names and list layouts. FL4Health is not needed.

Each appends something to a list of weight arrays, and splits it off again. Counts, dtypes and
shapes are checked both ways: what does not fit raises `shoestring.Error`, and an argument of the
wrong kind raises `TypeError`.
"""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring._errors import Error
from shoestring._sparse import Sparse, flattened

__all__ = [
    "ParameterPackerAdaptiveConstraint",
    "ParameterPackerWithClippingBit",
    "ParameterPackerWithControlVariates",
    "ParameterPackerWithLayerNames",
    "SparseCooParameterPacker",
]

_Array: TypeAlias = npt.NDArray[Any]
_Coo: TypeAlias = tuple[list[_Array], list[_Array], list[str]]


class ParameterPackerWithControlVariates:
    """Puts a model's weights and any number of SCAFFOLD's control variates into one list.

    The list has no header. So if `size_of_model_params` is wrong but within the list, unpacking
    cannot notice.

    Args:
        size_of_model_params: The number of weight arrays.

    Examples:
        >>> import numpy as np
        >>> from shoestring.fl4health import ParameterPackerWithControlVariates
        >>> packer = ParameterPackerWithControlVariates(size_of_model_params=1)
        >>> packer.unpack_parameters(packer.pack_parameters([np.ones(2)], [np.zeros(2)]))
        ([array([1., 1.])], [array([0., 0.])])
    """

    def __init__(self, size_of_model_params: int) -> None:
        size = size_of_model_params
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 0:
            raise Error(f"size_of_model_params must be a whole number from 0, not {size!r}")
        self.size_of_model_params: int = int(size)

    def pack_parameters(
        self, model_weights: Sequence[_Array], additional_parameters: Sequence[_Array]
    ) -> list[_Array]:
        """Appends the control variates to the weights.

        Args:
            model_weights: The weight arrays.
            additional_parameters: The control variates.

        Returns:
            One list of arrays.

        Raises:
            Error: The number of weight arrays is not `size_of_model_params`.
        """
        weights = _numeric("model_weights", model_weights)
        if len(weights) != self.size_of_model_params:
            raise Error(f"expected {self.size_of_model_params} weight arrays, not {len(weights)}")
        return weights + _numeric("additional_parameters", additional_parameters)

    def unpack_parameters(
        self, packed_parameters: Sequence[_Array]
    ) -> tuple[list[_Array], list[_Array]]:
        """Splits the control variates off again.

        Args:
            packed_parameters: A list from `pack_parameters`.

        Returns:
            The weights and the control variates.

        Raises:
            Error: The list has fewer than `size_of_model_params` arrays.
        """
        packed, split = _numeric("packed_parameters", packed_parameters), self.size_of_model_params
        if len(packed) < split:
            raise Error(
                f"expected {split} weight arrays and then variates, not {len(packed)} arrays"
            )
        return packed[:split], packed[split:]


class _NumberPacker:
    def unpack_parameters(self, packed_parameters: Sequence[_Array]) -> tuple[list[_Array], float]:
        """Splits the number off again.

        Args:
            packed_parameters: A list from `pack_parameters`.

        Returns:
            The weights and the number.

        Raises:
            Error: The last array is not a 0-d float64.
        """
        weights, last = _split_last(packed_parameters)
        if last.shape != () or last.dtype != np.float64:
            raise Error(f"the last array should be a 0-d float64, but is {last.dtype} {last.shape}")
        return weights, float(last)


class ParameterPackerWithClippingBit(_NumberPacker):
    """Puts a model's weights and a clipping bit or bound into one list.

    Examples:
        >>> import numpy as np
        >>> from shoestring.fl4health import ParameterPackerWithClippingBit
        >>> packer = ParameterPackerWithClippingBit()
        >>> packer.unpack_parameters(packer.pack_parameters([np.ones(2)], 1.0))
        ([array([1., 1.])], 1.0)
    """

    def pack_parameters(
        self, model_weights: Sequence[_Array], additional_parameters: float
    ) -> list[_Array]:
        """Appends the number to the weights, as a 0-d float64 array.

        Args:
            model_weights: The weight arrays.
            additional_parameters: The clipping bit or bound.

        Returns:
            One list of arrays.
        """
        return _append_number(model_weights, additional_parameters)


class ParameterPackerAdaptiveConstraint(_NumberPacker):
    """Puts a model's weights and FedProx's constraint, or a loss, into one list.

    Examples:
        >>> import numpy as np
        >>> from shoestring.fl4health import ParameterPackerAdaptiveConstraint
        >>> packer = ParameterPackerAdaptiveConstraint()
        >>> packer.unpack_parameters(packer.pack_parameters([np.ones(2)], 0.1))
        ([array([1., 1.])], 0.1)
    """

    def pack_parameters(
        self, model_weights: Sequence[_Array], extra_adaptive_variable: float
    ) -> list[_Array]:
        """Appends the number to the weights, as a 0-d float64 array.

        Args:
            model_weights: The weight arrays.
            extra_adaptive_variable: The constraint or the loss.

        Returns:
            One list of arrays.
        """
        return _append_number(model_weights, extra_adaptive_variable)


class ParameterPackerWithLayerNames:
    """Puts some of a model's layers and their names into one list.

    Examples:
        >>> import numpy as np
        >>> from shoestring.fl4health import ParameterPackerWithLayerNames
        >>> packer = ParameterPackerWithLayerNames()
        >>> packer.unpack_parameters(packer.pack_parameters([np.ones(2)], ["fc.bias"]))
        ([array([1., 1.])], ['fc.bias'])
    """

    def pack_parameters(
        self, model_weights: Sequence[_Array], weights_names: Sequence[str]
    ) -> list[_Array]:
        """Appends the names to the layers, as one array of strings.

        Args:
            model_weights: The layers' arrays.
            weights_names: A name for each.

        Returns:
            One list of arrays.

        Raises:
            Error: A name comes twice, or there are more or fewer names than arrays.
        """
        weights = _numeric("model_weights", model_weights)
        return [*weights, _names_array(weights_names, len(weights))]

    def unpack_parameters(
        self, packed_parameters: Sequence[_Array]
    ) -> tuple[list[_Array], list[str]]:
        """Splits the names off again.

        Args:
            packed_parameters: A list from `pack_parameters`.

        Returns:
            The layers and their names.

        Raises:
            Error: The last array does not have one name for each of the others.
        """
        weights, last = _split_last(packed_parameters)
        return weights, _names_in(last, len(weights))


class SparseCooParameterPacker:
    """Puts sparse tensors into one list.

    The list has every tensor's values, then every tensor's coordinates, then their shapes, and last
    one array of their names.

    Examples:
        >>> import numpy as np
        >>> from shoestring.fl4health import SparseCooParameterPacker
        >>> packer = SparseCooParameterPacker()
        >>> values, indices, shape = packer.extract_coo_info_from_dense(np.array([0.0, 7.0]))
        >>> packed = packer.pack_parameters([values], ([indices], [shape], ["fc.bias"]))
        >>> packer.unpack_parameters(packed)
        ([array([7.])], ([array([[1]])], [array([2])], ['fc.bias']))
    """

    def pack_parameters(
        self, model_parameters: Sequence[_Array], additional_parameters: _Coo
    ) -> list[_Array]:
        """Appends the coordinates, shapes and names to the values.

        Args:
            model_parameters: Each tensor's vector of values.
            additional_parameters: A tuple of three lists: the tensors' coordinates, their shapes
                and their names.

        Returns:
            One list of arrays.

        Raises:
            Error: The lists differ in length, or coordinates do not fit their values or shape.
        """
        if not isinstance(additional_parameters, tuple | list) or len(additional_parameters) != 3:
            raise TypeError("additional_parameters must be a tuple of indices, shapes and names")
        values = _numeric("model_parameters", model_parameters)
        indices = _numeric("the indices", additional_parameters[0])
        shapes = _numeric("the shapes", additional_parameters[1])
        names = _names_array(additional_parameters[2], len(values))
        _check_coo(values, indices, shapes, names.tolist())
        return [*values, *indices, *shapes, names]

    def unpack_parameters(self, packed_parameters: Sequence[_Array]) -> tuple[list[_Array], _Coo]:
        """Splits the coordinates, shapes and names off again.

        Args:
            packed_parameters: A list from `pack_parameters`.

        Returns:
            The values, and a tuple of the coordinates, the shapes and the names.

        Raises:
            Error: The list does not have that layout.
        """
        arrays, last = _split_last(packed_parameters)
        count, left_over = divmod(len(arrays), 3)
        if left_over:
            raise Error(
                f"expected three arrays for each tensor before the names, not {len(arrays)}"
            )
        names = _names_in(last, count)
        values, indices, shapes = (arrays[part * count : (part + 1) * count] for part in range(3))
        _check_coo(values, indices, shapes, names)
        return values, (indices, shapes, names)

    @staticmethod
    def extract_coo_info_from_dense(x: Any) -> tuple[_Array, _Array, _Array]:
        """Lists the elements of a dense tensor that are not zero.

        Args:
            x: A NumPy array or a torch tensor.

        Returns:
            Those values, a row of coordinates for each, and the tensor's shape.
        """
        sparse = Sparse.from_dense(x)
        return sparse.values, sparse.indices, np.array(sparse.shape, np.int64)


def _append_number(weights: Sequence[_Array], value: float) -> list[_Array]:
    number = np.asarray(value)
    if number.shape != () or number.dtype.kind not in "biuf":
        raise TypeError(f"expected one number to append, not {value!r}")
    return [*_numeric("model_weights", weights), number.astype(np.float64)]


def _listed(what: str, arrays: Sequence[_Array]) -> list[_Array]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{what} must be a list of arrays, not {type(arrays).__name__}")
    for position, array in enumerate(arrays):
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f"item {position} of {what} is {type(array).__name__}, not an array")
    return list(arrays)


def _numeric(what: str, arrays: Sequence[_Array]) -> list[_Array]:
    for position, array in enumerate(listed := _listed(what, arrays)):
        if array.dtype.kind in "OSU":
            raise Error(f"item {position} of {what} holds {array.dtype}, not numbers")
    return listed


def _split_last(packed: Sequence[_Array]) -> tuple[list[_Array], _Array]:
    arrays = _listed("packed_parameters", packed)
    if not arrays:
        raise Error("packed_parameters is empty, and so lacks what was appended")
    return _numeric("packed_parameters", arrays[:-1]), arrays[-1]


def _names_array(names: Sequence[str], count: int) -> _Array:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError("the names must be a list of strings")
    seen = set()
    for name in names:
        if name in seen:
            raise Error(f"the name {name!r} comes twice")
        if name.endswith("\0"):
            raise Error(f"the name {name!r} ends in NUL, which an array of strings would lose")
        seen.add(name)
    if len(names) != count:
        raise Error(f"there are {len(names)} names for {count} tensors")
    return np.array(names, np.str_)


def _names_in(last: _Array, count: int) -> list[str]:
    # FL4Health itself writes no names as an empty array of floats.
    if last.ndim != 1 or (last.dtype.kind != "U" and last.size):
        raise Error(f"the last array should be a vector of names, but is {last.dtype} {last.shape}")
    names: list[str] = _names_array(last.tolist(), count).tolist()
    return names


def _check_coo(
    values: list[_Array], indices: list[_Array], shapes: list[_Array], names: list[str]
) -> None:
    if not len(values) == len(indices) == len(shapes):
        raise Error(
            f"there are {len(values)} arrays of values, {len(indices)} of indices "
            f"and {len(shapes)} of shapes"
        )
    for name, own_values, own_indices, shape in zip(names, values, indices, shapes, strict=True):
        if shape.ndim != 1 or (shape.dtype.kind not in "iu" and shape.size):
            raise Error(f"tensor {name!r}: its shape must be a vector of whole numbers")
        try:
            flattened(Sparse(own_values, own_indices, tuple(shape)))
        except Error as error:
            raise Error(f"tensor {name!r}: {error}") from None
