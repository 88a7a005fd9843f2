"""One array of any framework, seen as memory that the core can read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt

from shoestring._errors import Error, Unsupported

_DLPACK_CPU = 1

FLOAT4_PAIR = "float4_e2m1fn_x2"
OPAQUE = "opaque"
_FLOAT8S = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
# For each dtype that NumPy lacks, a record of its size that bears its name.
_RECORDS = {
    name: np.dtype([(name, np.uint16 if name == "bfloat16" else np.uint8)])
    for name in ("bfloat16", *_FLOAT8S, FLOAT4_PAIR, OPAQUE)
}


def storage_dtype(name: str) -> np.dtype[Any]:
    """Gives a dtype for values that are only moved. It takes any name that a packet can hold."""
    return _RECORDS[name] if name in _RECORDS else np.dtype(name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """As `storage_dtype`, but one to compute with where there is one."""
    if name not in _RECORDS or name in (FLOAT4_PAIR, OPAQUE):
        return storage_dtype(name)
    import ml_dtypes  # It takes longer to import than all else together.

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The inverse of both."""
    return dtype.names[0] if dtype.names and _is_record(dtype) else dtype.name


def to_numpy(name: str, array: Any) -> npt.NDArray[Any]:
    """Shares the memory of a NumPy array or a dense torch tensor, whatever its dtype."""
    with naming(name):
        carrier, dtype = host_view(np.asarray(array) if isinstance(array, list | tuple) else array)
    return np.asarray(carrier).view(numpy_dtype(dtype) if dtype else np.asarray(carrier).dtype)


def to_torch(array: npt.NDArray[Any]) -> Any:
    """Shares a writable array's memory with a torch tensor, whatever its dtype."""
    try:
        import torch
    except ImportError:
        raise Unsupported("torch tensors need torch, which is not installed") from None
    if not is_extension(array.dtype):
        return torch.from_numpy(array)
    dtype = getattr(torch, dtype_name(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Says whether a dtype, such as bfloat16, comes from ml_dtypes or from here."""
    return dtype.type.__module__.startswith("ml_dtypes") or _is_record(dtype)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the tensor's name in front of any error."""
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"tensor {name!r} {error}") from None
    except Error as error:
        raise Error(f"tensor {name!r}: {error}") from None


def is_torch(array: Any) -> bool:
    """Says so without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_sharded(array: Any) -> bool:
    """Says whether it is a DTensor."""
    return hasattr(array, "device_mesh") and is_torch(array)


def local(tensor: Any) -> Any:
    """Gives this rank's shard of a DTensor, without a copy, and any other tensor as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def view_key(array: Any) -> tuple[object, ...] | None:
    """For a plain tensor on another device, gives a key that tied ones share."""
    if not is_torch(array) or array.device.type in ("cpu", "meta"):
        return None
    torch = sys.modules["torch"]
    is_plain = type(array) in (torch.Tensor, torch.nn.Parameter) and array.layout == torch.strided
    if not is_plain or array.is_nested or array.is_quantized:
        return None
    flags = array.is_conj(), array.is_neg()
    return array.device, array.data_ptr(), array.dtype, array.shape, array.stride(), flags


def host_view(array: Any) -> tuple[Any, str | None]:
    """Gives an array that the core can read, and its dtype's name unless DLPack tells it."""
    if is_torch(array):
        return _torch_view(array)
    if isinstance(array, np.ma.MaskedArray):
        raise Unsupported("is a masked array; pack its data and its mask as two tensors")
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        if array.__dlpack_device__()[0] != _DLPACK_CPU:
            return array.__dlpack__(max_version=(1, 0), dl_device=(_DLPACK_CPU, 0)), None
        if not hasattr(array, "__array__"):
            return array, None
    if hasattr(array, "__array__") or isinstance(array, int | float):
        return _numpy_view(np.asarray(array))
    raise Unsupported(
        f"is of type {type(array).__name__}, not an array; flatten nested containers, and put "
        "plain numbers and text in extras"
    )


def is_packable(dtype: np.dtype[Any]) -> bool:
    """Says whether it is a type of number, other than a long double."""
    return is_extension(dtype) or (dtype.kind in "biufc" and dtype.char not in "gG")


def _is_record(dtype: np.dtype[Any]) -> bool:
    return dtype.names is not None and dtype in _RECORDS.values()


def _numpy_view(array: npt.NDArray[Any]) -> tuple[Any, str]:
    dtype = array.dtype
    if not is_packable(dtype):
        raise Unsupported(f"has the dtype {dtype}, which cannot be packed")
    if not dtype.isnative or any(stride % dtype.itemsize for stride in array.strides):
        array = array.astype(dtype.newbyteorder("="), order="C")
    return (array.view(f"u{dtype.itemsize}") if is_extension(dtype) else array), dtype_name(dtype)


def _torch_view(tensor: Any) -> tuple[Any, str]:
    torch = sys.modules["torch"]
    if is_sharded(tensor):
        raise Unsupported(
            "is a DTensor; shoestring.own_shards(state_dict) gives this rank's part of the model, "
            "and full_tensor() gathers one tensor"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("is not a dense tensor; call to_dense() on it")
    if tensor.is_quantized:
        raise Unsupported("is quantized; pack its dequantize() or its int_repr()")
    if tensor.is_meta or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise Unsupported("has no values yet")
    dtype = str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    # NumPy takes few of torch's dtypes, so all but complex128 cross as integers of their size.
    carrier = getattr(torch, f"int{8 * tensor.element_size()}", tensor.dtype)
    return tensor.view(carrier).numpy(), dtype
