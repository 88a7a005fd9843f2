"""Flower's arrays to NumPy's and back, bfloat16 and float8 included."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from flwr.common import Array, ArrayRecord, Parameters
from numpy.lib import format as npy

from shoestring._arrays import Arrays, Framework, check_framework, named_items
from shoestring._errors import Unsupported
from shoestring._views import is_extension, numpy_dtype, to_numpy, to_torch

Values: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Values]

NUMPY = "numpy.ndarray"


def to_record(tensors: Arrays) -> ArrayRecord:
    """As `ArrayRecord(tensors)`, but it takes bfloat16 and float8, from torch or NumPy."""
    items = named_items(tensors, "tensors")
    return record_of({name: to_array(to_numpy(name, tensor)) for name, tensor in items})


def from_record(record: ArrayRecord, *, framework: Framework = "numpy") -> dict[str, Any]:
    """Gives a record's tensors by name, as fresh "numpy" arrays or "torch" tensors."""
    check_framework(framework)
    tensors = {}
    for name, array in record.items():
        if (values := view_of(array)) is None:
            raise Unsupported(f"array {name!r} is not a tensor; its type is {array.stype!r}")
        tensors[name] = to_torch(values.copy()) if framework == "torch" else values.copy()
    return tensors


def make_array(dtype: str, shape: Sequence[int], stype: str, data: bytes) -> Array:
    """As `Array`, in any Flower. The one that FL4Health pins wants the shape as a list."""
    try:
        return Array(dtype, tuple(shape), stype, data)
    except TypeError:
        return Array(dtype, list(shape), stype, data)


def record_of(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Gives a record of these very arrays."""
    record = ArrayRecord()
    record.update(arrays)
    return record


def to_array(values: Values) -> Array:
    """Writes the .npy format, which has no names for the dtypes of ml_dtypes but their sizes."""
    values = np.asarray(values, order="C")
    carrier = values.view(f"V{values.itemsize}") if is_extension(values.dtype) else values
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(carrier))
    data = b"".join([header.getvalue(), values.reshape(-1).view(np.uint8).data])
    return make_array(str(values.dtype), values.shape, NUMPY, data)


def to_arrays(tensors: Tensors) -> dict[str, Array]:
    """Empties `tensors` as it goes, so that no second model is held."""
    return {name: to_array(tensors.pop(name)) for name in list(tensors)}


def view_of(array: Array) -> Values | None:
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


def arrays_in(parameters: Parameters) -> dict[str, Array]:
    """Names the legacy API's tensors by position, as Flower does."""
    stype = parameters.tensor_type
    return {str(i): make_array("", (), stype, data) for i, data in enumerate(parameters.tensors)}


def parameters_of(arrays: Mapping[str, Array]) -> Parameters:
    """Undoes `arrays_in`."""
    stype = next((array.stype for array in arrays.values()), NUMPY)
    return Parameters([array.data for array in arrays.values()], stype)
