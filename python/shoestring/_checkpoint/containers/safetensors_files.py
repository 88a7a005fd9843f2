"""The safetensors format. Its library can neither tell where a tensor lies, nor stream."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoestring._arguments import text_of
from shoestring._checkpoint.containers.scan_result import Malformed, ScanResult, checked_sizes
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Layout, Region
from shoestring._errors import Error
from shoestring._views import FLOAT4_PAIR, dtype_name, storage_dtype

_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000  # as the library has it
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": FLOAT4_PAIR,  # whose last axis counts values in the file, and pairs in torch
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


def scan(data: ByteArray) -> ScanResult:
    """Gives the tensors in the order in which they lie."""
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > _LONGEST_HEADER:
        return ScanResult()
    if start > len(data):
        raise Malformed("it is cut short")
    header = json.loads(data[8:start].tobytes())
    if not isinstance(header, dict):
        raise Malformed("its header is no JSON object")
    metadata = header.pop(_METADATA, None) or {}
    if not all(isinstance(item, dict) for item in (metadata, *header.values())):
        raise Malformed("its header does not describe tensors")

    found = ScanResult(
        "safetensors", metadata={text_of(k): text_of(v) for k, v in metadata.items()}
    )
    places = {name: checked_sizes(item.get("data_offsets")) for name, item in header.items()}
    for name in sorted(places, key=places.__getitem__):
        first, end = places[name]
        if start + end > len(data):
            raise Malformed("it is cut short")
        region = _region(start + first, header[name])
        if not (region and region.nbytes == end - first and found.add(name, region, data)):
            found.others.append(f"the tensor {name!r}")
    return found


def lay_out(
    layouts: Mapping[str, Layout], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Gives the start of a file of these tensors in this order, and each one's offset.

    Packets hold real headers as differences from this, so what it gives must never change.
    """
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for name, (dtype, shape) in layouts.items():
        code = _CODES.get(dtype_name(dtype))
        if code is None or name == _METADATA or (code == "F4" and not shape):
            raise Error(f"safetensors cannot hold the {dtype} tensor {name!r}; use .npz or .pt")
        starts[name], end = end, end + math.prod(shape) * dtype.itemsize
        shown = (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape
        header[name] = {"dtype": code, "shape": shown, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + start for name, start in starts.items()}
    return len(text).to_bytes(8, "little") + text, offsets


def likely_header(layouts: Mapping[str, Layout]) -> ByteArray:
    """Gives the header that a file of these tensors most likely has."""
    return np.frombuffer(lay_out(layouts, {})[0], np.uint8)


def _region(offset: int, item: dict[str, Any]) -> Region | None:
    shape, code = checked_sizes(item.get("shape")), str(item.get("dtype"))
    if code == "F4":
        if not shape or shape[-1] % 2:
            return None
        shape = (*shape[:-1], shape[-1] // 2)
    return Region(offset, storage_dtype(_DTYPES[code]), shape) if code in _DTYPES else None
