"""Files of `torch.save`: zips since torch 1.6, and pickles followed by storages before.

torch is not needed to read them, and its own loader is never called.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from shoestring._checkpoint.containers import pickles, torch_trees
from shoestring._checkpoint.containers.pickles import Name, Object, Persistent
from shoestring._checkpoint.containers.scan_result import Malformed, ScanResult, checked_sizes
from shoestring._checkpoint.containers.zips import Member
from shoestring._checkpoint.files.inputs import ByteArray
from shoestring._checkpoint.files.regions import Range, Region
from shoestring._views import FLOAT4_PAIR, is_extension, storage_dtype

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QInt32": "int32",
    **dict.fromkeys(("QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"), "uint8"),
}
# Those that have no class of storage, and are named beside one of bytes.
_NEWER_DTYPES = {
    *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
    *(FLOAT4_PAIR, "uint16", "uint32", "uint64"),
}


def is_archive(members: list[Member]) -> bool:
    """Says whether a zip is torch's."""
    return any(member.name.partition("/")[2] == "data.pkl" for member in members)


def is_legacy(start: bytes) -> bool:
    """Takes a file's first 32 bytes."""
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start


def scan_archive(data: ByteArray, members: list[Member]) -> ScanResult:
    """Takes a zip of which `is_archive` holds."""
    ranges = {m.name.partition("/")[2]: (m.start, m.end) for m in members if m.is_stored}
    if "data.pkl" not in ranges:
        return ScanResult("torch")
    root, _ = pickles.load(data[slice(*ranges["data.pkl"])])
    is_big = data[slice(*ranges.get("byteorder", (0, 0)))][:4].tobytes() == b"big"
    return _gather(data, root, lambda key: ranges.get(f"data/{key}"), is_big=is_big)


def scan_legacy(data: ByteArray) -> ScanResult:
    """Takes a file of which `is_legacy` holds."""
    values, start = [], 0
    storages: list[Persistent] = []
    for _ in ("magic", "version", "system", "root", "keys"):
        value, size = pickles.load(data[start:], storages)
        values.append(value)
        start += size
    *_, root, keys = values
    if not isinstance(keys, Object) or not all(isinstance(key, str) for key in keys.elements):
        raise Malformed("its list of storages is damaged")

    dtypes = dict(filter(None, map(_storage_of, storages)))
    ranges = {}
    for key in keys.elements:
        if key not in dtypes:  # Its size is unknown, and so is the place of all that follow.
            break
        count = int.from_bytes(data[start : start + 8].tobytes(), "little")
        ranges[key] = (start + 8, start := start + 8 + count * dtypes[key].itemsize)
        if start > len(data):
            raise Malformed("it is cut short")
    return _gather(data, root, ranges.get, is_big=False)


def _gather(
    data: ByteArray, root: Any, find: Callable[[str], Range | None], *, is_big: bool
) -> ScanResult:
    found = ScanResult("torch")
    others: dict[str, str] = {}
    for leaf in torch_trees.leaves_of(root):
        region = leaf.call and _region(leaf.call, find, is_big=is_big)
        is_added = region and found.add(leaf.name, region, data, is_inner=leaf.is_inner)
        if leaf.is_inner or not is_added:
            is_whole = leaf.path in ((), (leaf.top,))
            others.setdefault(leaf.top, f"{'' if is_whole else 'the plain values in '}{leaf.top!r}")
    found.others = [words if top else "its own object" for top, words in others.items()]
    found.is_list = torch_trees.is_tensor_list(root) and not others
    return found


def _storage_of(storage: Any) -> tuple[str, np.dtype[Any]] | None:
    """Gives its key and its dtype. It skips the views of storages that the oldest files have."""
    match storage:
        case Persistent(("storage", Name(text), str(key), _, _, *rest)) if not any(rest):
            name = _STORAGES.get(text.rpartition(".")[2].removesuffix("Storage"))
            return (key, storage_dtype(name)) if name else None
    return None


def _region(call: Object, find: Callable[[str], Range | None], *, is_big: bool) -> Region | None:
    if len(call.arguments) < 4:
        return None
    storage, first, shape, strides, *rest = call.arguments
    key, dtype = _storage_of(storage) or ("", None)
    if call.maker.endswith("_v3"):
        named = rest.pop(2) if len(rest) > 2 else None
        name = named.text.removeprefix("torch.") if isinstance(named, Name) else ""
        dtype = storage_dtype(name) if key and name in _NEWER_DTYPES else None
    # A tensor that is marked as conjugated or negated does not lie there as it is.
    is_marked = len(rest) > 2 and bool(torch_trees.items_of(rest[2]))
    if dtype is None or is_marked or (where := find(key)) is None:
        return None
    if is_big and dtype.itemsize > 1:
        if is_extension(dtype):
            return None
        dtype = dtype.newbyteorder()

    (first,), shape, strides = checked_sizes([first]), checked_sizes(shape), checked_sizes(strides)
    if len(shape) != len(strides):
        raise Malformed("a tensor has not one stride for each axis")
    size = dtype.itemsize
    start = where[0] + first * size * (0 not in shape)
    region = Region.strided(start, dtype, shape, tuple(size * stride for stride in strides))
    return region if region.end <= where[1] else None
