"""Frameworks' arrays to the core's tensors and back, without a copy where the layout allows."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import ml_dtypes  # noqa: F401 - teaches NumPy the names of bfloat16 and the float8 types
import numpy as np
import numpy.typing as npt

from shoestring import _core
from shoestring._errors import Error, Unsupported

Arrays: TypeAlias = Mapping[str, Any] | Sequence[Any]
Framework: TypeAlias = Literal["numpy", "torch"]

_DLPACK_CPU = 1


def to_core(arrays: Arrays, argument: str = "tensors") -> _core.Tensors:
    """Views the arrays. Only those on another device or in an odd layout are copied."""
    tensors = _core.Tensors()
    tensors.is_list = not isinstance(arrays, Mapping)
    for name, array in _items(arrays, argument):
        with _naming(name):
            tensors.append(name, *_host_view(array))
    return tensors


def base_to_core(base: Arrays | None) -> _core.Tensors | None:
    """As `to_core`, for an optional base."""
    return None if base is None else to_core(base, "base")


class Destination:
    """Which framework and device each result goes to: those of its base, unless told."""

    def __init__(self, base: Arrays | None, framework: Framework | None) -> None:
        if framework not in (None, "numpy", "torch"):
            raise Error(f"unknown framework {framework!r}; choose from numpy, torch")
        self._framework = framework
        self._base = {} if base is None else dict(_items(base, "base"))

    def __call__(self, tensors: _core.Tensors) -> Any:
        """Gives a dict of arrays, or a list if a list was packed."""
        fallback = next(iter(self._base.values()), None)
        arrays = {}
        for position, (own_name, dtype, shape, data) in enumerate(tensors.export()):
            name = str(position) if tensors.is_list else own_name
            array = data.view(dtype).reshape(shape)
            arrays[name] = self._convert(array, self._base.get(name, fallback))
        return list(arrays.values()) if tensors.is_list else arrays

    def _convert(self, array: npt.NDArray[Any], like: Any) -> Any:
        if self._framework == "numpy":
            return array
        if _is_torch(like):
            return to_torch(array).to(like.device)
        if self._framework == "torch":
            return to_torch(array)
        if hasattr(like, "__array_namespace__") and not isinstance(like, np.ndarray | np.generic):
            return like.__array_namespace__().asarray(array, device=like.device)
        return array


def to_numpy(name: str, array: Any) -> npt.NDArray[Any]:
    """Shares the memory of a NumPy array or a dense torch tensor, whatever its dtype."""
    with _naming(name):
        carrier, dtype = _host_view(array)
    return np.asarray(carrier).view(np.dtype(dtype))


def to_torch(array: npt.NDArray[Any]) -> Any:
    """Shares a writable array's memory with a torch tensor, whatever its dtype."""
    try:
        import torch
    except ImportError:
        raise Unsupported("torch tensors need torch, which is not installed") from None
    if not is_extension(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Says whether a dtype, such as bfloat16, comes from ml_dtypes and not from NumPy itself."""
    return dtype.type.__module__.startswith("ml_dtypes")


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"tensor {name!r} {error}") from None


def _items(arrays: Arrays, argument: str) -> Iterable[tuple[str, Any]]:
    if isinstance(arrays, Mapping):
        for name in arrays:
            if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
                raise Error(f"a tensor's name must be a string of valid Unicode, not {name!r}")
        return arrays.items()
    if isinstance(arrays, Sequence) and not isinstance(arrays, str | bytes | bytearray):
        return ((str(position), array) for position, array in enumerate(arrays))
    raise Error(
        f"{argument} must be a mapping from names to arrays, such as a state dict, or a list of "
        f"arrays, not {type(arrays).__name__}"
    )


def _is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _host_view(array: Any) -> tuple[Any, str | None]:
    """Gives an array that the core can read, and its dtype's name unless DLPack tells it."""
    if _is_torch(array):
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


def _numpy_view(array: npt.NDArray[Any]) -> tuple[Any, str]:
    dtype = array.dtype
    if not is_extension(dtype) and (dtype.kind not in "biufc" or dtype.char in "gG"):
        raise Unsupported(f"has the dtype {dtype}, which cannot be packed")
    if not dtype.isnative or any(stride % dtype.itemsize for stride in array.strides):
        array = array.astype(dtype.newbyteorder("="), order="C")
    return (array.view(f"u{dtype.itemsize}") if is_extension(dtype) else array), dtype.name


def _torch_view(tensor: Any) -> tuple[Any, str]:
    torch = sys.modules["torch"]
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
