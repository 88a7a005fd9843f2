"""Models in files. No reader runs code from the file."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from shoestring import Error
from shoestring._arrays import Arrays
from shoestring._cli.options import about
from shoestring._output import check_output, replacing
from shoestring._views import is_extension, to_numpy, to_torch


@dataclass(frozen=True)
class Model:
    """A file's tensors, and the text that a safetensors file keeps beside them."""

    tensors: Arrays
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def arrays(self) -> list[Any]:
        """The tensors without their names."""
        return list(_named(self.tensors).values())

    @property
    def is_list(self) -> bool:
        """Whether the tensors have no names."""
        return not isinstance(self.tensors, Mapping)

    def as_numpy(self) -> dict[str, Any]:
        """Views the tensors as NumPy arrays, by name or else by position."""
        return {name: to_numpy(name, array) for name, array in _named(self.tensors).items()}


def read_model(path: Path) -> Model:
    """Reads the format that the file's extension names."""
    path.open("rb").close()  # for the system's own word on a missing or unreadable file
    with about(path):
        kind = _format_of(path)
        try:
            return kind.read(path)
        except (Error, MemoryError):
            raise
        except Exception as error:  # Each library has its own exceptions for a damaged file.
            raise Error(f"not a whole, valid {path.suffix} file ({_gist(error)})") from None


def read_base(path: Path | None) -> Model | None:
    """As `read_model`, for an optional file."""
    return None if path is None else read_model(path)


def check_packet_output(path: Path, *, keep: tuple[Path | None, ...]) -> None:
    """Fails before any long work if no packet can be written to `path`, or it would be a loss."""
    check_output(path, keep=keep)
    if path.suffix.lower() in _FORMATS and path.exists():
        raise Error(f"cannot write {path}: a packet would replace what is named like a model")


def check_model_output(path: Path, *, keep: tuple[Path, ...]) -> None:
    """Fails before any long work if no model can be written to `path`."""
    check_output(path, keep=keep)
    with about(path):
        _format_of(path)


def write_model(path: Path, model: Model) -> None:
    """Writes NumPy tensors whole or not at all."""
    with replacing(path) as temporary, about(path):
        try:
            _format_of(path).write(temporary, model)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise Error(f"could not be written ({_gist(error)})") from None


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


def _named(tensors: Arrays, prefix: str = "") -> dict[str, Any]:
    if isinstance(tensors, Mapping):
        return dict(tensors)
    return {f"{prefix}{position}": array for position, array in enumerate(tensors)}


_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _read_safetensors(path: Path) -> Model:
    # The library checks that the tensors fill the end of the file with no gaps. They are then
    # mapped here, since its NumPy loader copies them and knows no float8.
    with safetensors.safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        layouts = {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        metadata = file.metadata() or {}
    rest = np.asarray(np.memmap(path, mode="r"))
    tensors = {}
    for name, (code, shape) in reversed(layouts.items()):
        if code not in _SAFETENSORS_DTYPES:
            raise Error(f"tensor {name!r} has the dtype {code}, which cannot be packed")
        dtype = np.dtype(_SAFETENSORS_DTYPES[code])
        rest, data = np.split(rest, [len(rest) - math.prod(shape) * dtype.itemsize])
        tensors[name] = data.view(dtype).reshape(shape)
    return Model(dict(reversed(tensors.items())), metadata)


def _write_safetensors(path: Path, model: Model) -> None:
    tensors = _named(model.tensors)
    for name, array in tensors.items():
        if array.dtype.name not in _SAFETENSORS_DTYPES.values() or name == "__metadata__":
            raise Error(f"safetensors cannot hold the {array.dtype} tensor {name!r}; use .npz")
    safetensors.numpy.save_file(tensors, path, model.metadata or None)


def _read_npz(path: Path) -> Model:
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            tensors[member.removesuffix(".npy")] = array
    return Model(tensors)


def _write_npz(path: Path, model: Model) -> None:
    # np.savez takes names as keywords, and so cannot write a tensor called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in _named(model.tensors, "arr_").items():
            if is_extension(array.dtype) or "\0" in name:
                raise Error(f"npz cannot hold the {array.dtype} tensor {name!r}; use .safetensors")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Error("this format needs torch; install it, or use .safetensors or .npz") from None
    return torch


def _read_torch(path: Path) -> Model:
    torch = _import_torch()
    if torch.__version__ < "2.6":
        raise Error("torch before 2.6 can run code from a file even with weights only; upgrade it")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            tensors = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Error(
            "not a file of plain weights, and other pickles are never loaded; "
            "save the model's state_dict() instead"
        ) from None
    except OSError:
        raise ValueError("it seems to be cut short") from None
    if not isinstance(tensors, Mapping | list | tuple):
        raise Error(f"it holds a {type(tensors).__name__}; save a state_dict() instead")
    for name, value in _named(tensors).items():
        if not isinstance(value, torch.Tensor):
            raise Error(
                f"{name!r} is a {type(value).__name__}, not a tensor; save the state_dict() alone"
            )
        if value.layout != torch.strided:
            raise Error(f"{name!r} is not a dense tensor; save its to_dense()")
    return Model(tensors)


def _write_torch(path: Path, model: Model) -> None:
    tensors = {name: to_torch(array) for name, array in _named(model.tensors).items()}
    with path.open("wb") as file:
        _import_torch().save(
            tensors if isinstance(model.tensors, Mapping) else list(tensors.values()), file
        )


class _Format(NamedTuple):
    read: Callable[[Path], Model]
    write: Callable[[Path, Model], None]


_FORMATS = {
    ".safetensors": _Format(_read_safetensors, _write_safetensors),
    ".npz": _Format(_read_npz, _write_npz),
    **dict.fromkeys((".pt", ".pth", ".bin"), _Format(_read_torch, _write_torch)),
}


def _format_of(path: Path) -> _Format:
    if path.suffix.lower() not in _FORMATS:
        raise Error(f"a model's file name must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]
