"""Flower's arrays to NumPy's and back, bfloat16 and float8 included."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.common import Array, ArrayRecord
from numpy.lib import format as npy

from shoestring._arrays import Arrays, Framework, check_framework, named_items
from shoestring._errors import Unsupported
from shoestring._views import is_extension, numpy_dtype, to_numpy, to_torch
from shoestring.flower._wire.tensors import Tensors, Values

NUMPY = "numpy.ndarray"


def to_record(tensors: Arrays) -> ArrayRecord:
    """Puts tensors in a Flower record, even those of bfloat16 or float8, which Flower refuses.

    Args:
        tensors: A state dict or a list, of torch tensors or NumPy arrays.

    Returns:
        A record with a copy of each tensor. A list's tensors are named by their positions.

    Examples:
        >>> import ml_dtypes
        >>> import numpy as np
        >>> from shoestring.flower import to_record
        >>> record = to_record({"weight": np.ones((2, 3), ml_dtypes.bfloat16)})
        >>> record["weight"].dtype
        'bfloat16'
    """
    items = named_items(tensors, "tensors")
    return make_record({name: to_array(to_numpy(name, tensor)) for name, tensor in items})


def from_record(record: ArrayRecord, *, framework: Framework = "numpy") -> dict[str, Any]:
    """Reads the tensors of a Flower record, even those of bfloat16 or float8.

    Args:
        record: A record from `to_record`, or any other whose arrays are in NumPy's format.
        framework: "numpy" for NumPy arrays, or "torch" for torch tensors.

    Returns:
        A writable copy of each tensor, by name.

    Raises:
        Unsupported: An array of the record is not a tensor.

    Examples:
        >>> import numpy as np
        >>> from shoestring.flower import from_record, to_record
        >>> from_record(to_record({"bias": np.zeros(2, np.float32)}))
        {'bias': array([0., 0.], dtype=float32)}
    """
    check_framework(framework)
    tensors = {}
    for name, array in record.items():
        if (values := view_values(array)) is None:
            raise Unsupported(f"array {name!r} is not a tensor; its type is {array.stype!r}")
        tensors[name] = to_torch(values.copy()) if framework == "torch" else values.copy()
    return tensors


def make_array(dtype: str, shape: Sequence[int], stype: str, data: bytes) -> Array:
    """Makes an `Array` in any Flower. The one that FL4Health pins wants the shape as a list."""
    try:
        return Array(dtype, tuple(shape), stype, data)
    except TypeError:
        return Array(dtype, list(shape), stype, data)


def make_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Makes a record that holds these very arrays, where Flower's constructor makes new ones."""
    record = ArrayRecord()
    record.update(arrays)
    return record


def to_array(values: Values) -> Array:
    """Serializes a tensor as .npy. That has no bfloat16 or float8, so those go as raw bytes."""
    values = np.asarray(values, order="C")
    carrier = values.view(f"V{values.itemsize}") if is_extension(values.dtype) else values
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(carrier))
    data = b"".join([header.getvalue(), values.reshape(-1).view(np.uint8).data])
    return make_array(str(values.dtype), values.shape, NUMPY, data)


def to_arrays(tensors: Tensors) -> dict[str, Array]:
    """Serializes the tensors, and empties the dict as it goes, so that no second model is held."""
    return {name: to_array(tensors.pop(name)) for name in list(tensors)}


def view_values(array: Array) -> Values | None:
    """Gives the values without a copy, or None if they are not in the .npy format."""
    if array.stype != NUMPY:
        return None
    file = io.BytesIO(array.data)
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.kind == "V" and not dtype.names:
            # The legacy API drops an array's dtype. Two bytes without one can only be bfloat16.
            dtype = numpy_dtype(array.dtype or ("bfloat16" if dtype.itemsize == 2 else dtype.str))
        values = np.frombuffer(array.data, dtype, math.prod(shape), file.tell())
    except (ValueError, TypeError):
        return None
    return values.reshape(shape, order="F" if is_fortran else "C")
