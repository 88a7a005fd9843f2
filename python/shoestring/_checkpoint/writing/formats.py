"""Writing tensors to a new file, in the format that its extension names."""

import math
import mmap
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from shoestring import _extra_state
from shoestring._checkpoint.containers import safetensors_files
from shoestring._checkpoint.containers.scan_result import Kind
from shoestring._checkpoint.errors import errors_naming
from shoestring._checkpoint.files.regions import Array, Region
from shoestring._checkpoint.model.weights import INDEX_SUFFIX
from shoestring._checkpoint.writing.sources import Source
from shoestring._errors import Error
from shoestring._views import OPAQUE, dtype_name, is_extension, to_torch

# Makes what `torch.save` is given from the arrays.
Arrange: TypeAlias = Callable[[dict[str, Array]], Any]

_KINDS: dict[str, Kind] = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
}
_ALIGNMENT = 64


def kind_named_by(path: Path) -> Kind | None:
    """Gives the format that the path's extension names, if any."""
    return _KINDS.get(path.suffix.lower())


def require_kind(path: Path) -> Kind:
    """Gives the format that an output's extension names, and raises if it names none."""
    kind = kind_named_by(path)
    if kind is None:
        raise Error(f"{path}: a model's file name must end in one of {', '.join(_KINDS)}")
    return kind


def is_packet(path: Path) -> bool:
    """Whether the file starts as a packet does."""
    with path.open("rb") as file:
        return file.read(4) == b"SHOE"


def root_of(path: Path) -> Path:
    """Gives the real path of an input, which for an index is its folder."""
    return (path.parent if path.name.endswith(INDEX_SUFFIX) else path).resolve()


def write_tensors(
    file: BinaryIO,
    path: Path,
    source: Source,
    names: Sequence[str],
    metadata: Mapping[str, str],
    arrange: Arrange | None = None,
) -> list[str]:
    """Writes the file that is to become `path`, and names what that could not hold."""
    kind = require_kind(path)
    objects = [name for name in names if dtype_name(source.layouts[name].dtype) == OPAQUE]
    arrays = [name for name in names if name not in objects]
    with errors_naming(path):
        if kind == "safetensors":
            _write_safetensors(file, source, arrays, metadata)
        elif kind == "npz":
            _write_npz(file, source, arrays)
        else:
            _write_torch(file, path, source, names, arrange)
    lost = [] if kind == "safetensors" else [f"the metadata {key!r}" for key in metadata]
    return lost + ([] if kind == "torch" else [repr(name) for name in objects])


def _write_safetensors(
    file: BinaryIO, source: Source, names: list[str], metadata: Mapping[str, str]
) -> None:
    """Puts wider dtypes first, so that every tensor is aligned."""
    ordered = sorted(names, key=lambda name: -source.layouts[name].dtype.itemsize)
    header, offsets = safetensors_files.lay_out({n: source.layouts[n] for n in ordered}, metadata)
    file.write(header)
    file.flush()
    source.write(file.fileno(), offsets)


def _write_npz(file: BinaryIO, source: Source, names: list[str]) -> None:
    """Does without `np.savez`, which takes names as keywords and so refuses one called "file"."""
    for name in names:
        if is_extension(dtype := source.layouts[name].dtype) or "\0" in name:
            raise Error(
                f"npz cannot hold the {dtype_name(dtype)} tensor {name!r}; use .safetensors"
            )
    prefix = "arr_" if source.is_list else ""
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, source.read(name), allow_pickle=False)


def _write_torch(
    file: BinaryIO, path: Path, source: Source, names: Sequence[str], arrange: Arrange | None
) -> None:
    try:
        import torch
    except ImportError:
        raise Error("this format needs torch; install it, or use .safetensors or .npz") from None

    def flat(arrays: dict[str, Array]) -> Any:
        values = {name: _for_torch(x) for name, x in arrays.items()}
        return list(values.values()) if source.is_list else values

    try:
        torch.save((arrange or flat)(_on_disk(source, names, path)), file)
    except RuntimeError as error:  # torch's, which hides the system's
        cause = getattr(error.__context__, "strerror", None) or str(error).partition("\n")[0]
        raise Error(f"could not be written ({cause})") from None


def _for_torch(array: Array) -> Any:
    return _extra_state.decode(array) if dtype_name(array.dtype) == OPAQUE else to_torch(array)


def _on_disk(source: Source, names: Sequence[str], beside: Path) -> dict[str, Array]:
    """torch takes all tensors at once, so they wait in a temporary file."""
    regions, end = {}, 0
    for name in names:
        regions[name] = Region(end, *source.layouts[name])
        end = math.ceil(regions[name].end / _ALIGNMENT) * _ALIGNMENT
    folder = next(parent for parent in beside.resolve().parents if parent.is_dir())
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(end + 1)
        source.write(file.fileno(), {name: region.offset for name, region in regions.items()})
        data = mmap.mmap(file.fileno(), 0)
    return {name: region.view(data) for name, region in regions.items()}
