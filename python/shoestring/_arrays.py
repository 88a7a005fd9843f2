"""Frameworks' arrays to the core's tensors and back, without a copy where the layout allows."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from shoestring import _core, _extra_state
from shoestring._errors import Error
from shoestring._sparse import Sparse, flattened, unflattened
from shoestring._views import OPAQUE, host_view, is_torch, naming, numpy_dtype, to_torch, view_key

Arrays: TypeAlias = Mapping[str, Any] | Sequence[Any]
Framework: TypeAlias = Literal["numpy", "torch"]


def to_core(arrays: Arrays, argument: str = "tensors", *, dense: bool = False) -> _core.Tensors:
    """Views the arrays. Only those on another device or in an odd layout are copied."""
    tensors = _core.Tensors()
    tensors.is_list = not isinstance(arrays, Mapping)
    on_host: dict[object, Any] = {}  # Tied tensors on a device are copied once, and so stay tied.
    for name, array in named_items(arrays, argument):
        with naming(name):
            sparse = _as_sparse(array)
            # Earlier packets count a number in their base as the array that it is taken for.
            if _extra_state.is_opaque(name, array) and not (
                argument == "base" and isinstance(array, int | float)
            ):
                array = _extra_state.encode(array)
            elif key := view_key(array):
                array = on_host[key] = on_host[key] if key in on_host else array.detach().cpu()
            if sparse is None or dense:
                tensors.append(name, *host_view(array if sparse is None else sparse.to_dense()))
            else:
                values, positions = flattened(sparse)
                tensors.append(name, *host_view(values))
                tensors.scatter_last(sparse.shape, positions)
    return tensors


def base_to_core(base: Arrays) -> _core.Tensors:
    """As `to_core`, for a base, in which sparse tensors are made dense."""
    return to_core(base, "base", dense=True)


def check_framework(framework: Framework | None) -> None:
    """Raises unless results can be given in it."""
    if framework not in (None, "numpy", "torch"):
        raise Error(f"unknown framework {framework!r}; choose from numpy, torch")


def stand_ins(arrays: Arrays) -> dict[str, Any]:
    """Gives a base that tells `Destination` the same of NumPy and torch, but holds no values."""
    return {
        name: sys.modules["torch"].empty(0, device=array.device) if is_torch(array) else None
        for name, array in named_items(arrays, "base")
        if not _extra_state.is_opaque(name, array)
    }


class Destination:
    """Which framework and device each result goes to: those of its base, unless told."""

    def __init__(self, base: Arrays | None, framework: Framework | None) -> None:
        check_framework(framework)
        self._framework = framework
        items = () if base is None else named_items(base, "base")
        self._base = {name: each for name, each in items if not _extra_state.is_opaque(name, each)}

    def __call__(self, tensors: _core.Tensors) -> Any:
        """Gives a dict of arrays, or a list if a list was packed."""
        fallback = next(iter(self._base.values()), None)
        arrays = {}
        for position, (own_name, dtype, shape, data, positions) in enumerate(tensors.export()):
            name = str(position) if tensors.is_list else own_name
            values, like = data.view(numpy_dtype(dtype)), self._base.get(name, fallback)
            if dtype == OPAQUE:
                arrays[name] = _extra_state.decode(values)
            elif positions is None:
                arrays[name] = self._convert(values.reshape(shape), like)
            else:
                arrays[name] = self._convert_sparse(
                    unflattened(values, positions, tuple(shape)), like
                )
        return list(arrays.values()) if tensors.is_list else arrays

    def _convert_sparse(self, sparse: Sparse, like: Any) -> Any:
        if self._framework != "numpy" and is_torch(like):
            return sparse.to_torch().to(like.device)
        return sparse.to_torch() if self._framework == "torch" else sparse

    def _convert(self, array: npt.NDArray[Any], like: Any) -> Any:
        if self._framework == "numpy":
            return array
        if is_torch(like):
            return to_torch(array).to(like.device)
        if self._framework == "torch":
            return to_torch(array)
        if hasattr(like, "__array_namespace__") and not isinstance(like, np.ndarray | np.generic):
            return like.__array_namespace__().asarray(array, device=like.device)
        return array


def _as_sparse(array: Any) -> Sparse | None:
    if is_torch(array) and "sparse" in str(array.layout):
        return Sparse.from_torch(array)
    return array if isinstance(array, Sparse) else None


def named_items(arrays: Arrays, argument: str) -> Iterable[tuple[str, Any]]:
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
