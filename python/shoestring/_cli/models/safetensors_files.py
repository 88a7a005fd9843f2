"""The safetensors format. Its library checks files, but can neither map float8 nor stream."""

import json
import math
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from shoestring import Error
from shoestring._cli.models.mapping import array_at, bytes_of, map_file
from shoestring._cli.models.model import Layout, Model, Shard, Source, Storage

_METADATA = "__metadata__"
_DTYPES = {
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
_CODES = {name: code for code, name in _DTYPES.items()}


def read(path: Path) -> Model:
    """Maps the tensors."""
    with safetensors.safe_open(path, "numpy"):
        data = map_file(path)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    metadata = header.pop(_METADATA, None) or {}
    arrays = {}
    for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        if item["dtype"] not in _DTYPES:
            raise Error(f"tensor {name!r} has the dtype {item['dtype']}, which cannot be packed")
        layout = Layout(np.dtype(_DTYPES[item["dtype"]]), tuple(item["shape"]))
        arrays[name] = array_at(data, start + item["data_offsets"][0], layout)
    return Model(arrays, Storage([Shard(list(arrays), metadata)]))


def write(file: BinaryIO, shard: Shard, source: Source, _folder: Path) -> None:
    """Puts wider dtypes first, so that every tensor is aligned."""
    names = sorted(shard.names, key=lambda name: -source.layouts[name].dtype.itemsize)
    header: dict[str, Any] = {_METADATA: shard.metadata} if shard.metadata else {}
    end = 0
    for name in names:
        dtype, shape = source.layouts[name]
        if dtype.name not in _CODES or name == _METADATA:
            raise Error(f"safetensors cannot hold the {dtype} tensor {name!r}; use .npz")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(bytes_of(source.read(name)))
