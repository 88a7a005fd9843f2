"""NumPy's archives."""

import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shoestring import Error
from shoestring._cli.models.mapping import spool
from shoestring._cli.models.model import Array, Model, Shard, Source, Storage
from shoestring._views import is_extension, to_numpy


def read(path: Path) -> Model:
    """Members may be compressed, so large ones are extracted to a temporary file."""
    with zipfile.ZipFile(path) as archive:

        def extract(member: str) -> tuple[str, Array]:
            name = member.removesuffix(".npy")
            with archive.open(member) as file:
                return name, to_numpy(name, np.lib.format.read_array(file, allow_pickle=False))

        arrays = spool(map(extract, archive.namelist()), None)
    return Model(arrays, Storage([Shard(list(arrays))]))


def write(file: BinaryIO, shard: Shard, source: Source, _folder: Path) -> None:
    """Does without `np.savez`, which takes names as keywords and so refuses one called "file"."""
    for name in shard.names:
        if is_extension(dtype := source.layouts[name].dtype) or "\0" in name:
            raise Error(f"npz cannot hold the {dtype} tensor {name!r}; use .safetensors")
    prefix = "arr_" if source.is_list else ""
    with zipfile.ZipFile(file, "w") as archive:
        for name in shard.names:
            with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, source.read(name), allow_pickle=False)
