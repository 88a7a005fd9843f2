"""Folders of torch.distributed.checkpoint.

A hidden pickle says where each piece of each tensor lies, as a small file within a rank's own.
"""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from shoestring._checkpoint.containers import pickles, scan, scan_guarded
from shoestring._checkpoint.containers.scan_result import (
    SINGLE_TENSOR_NAME,
    Malformed,
    ScanResult,
    checked_sizes,
)
from shoestring._checkpoint.containers.torch_trees import attributes_of, items_of
from shoestring._checkpoint.files.inputs import ByteArray

METADATA = ".metadata"


class Piece(NamedTuple):
    """A whole tensor under its own name, or a shard under one like "weight@512,0"."""

    start: int
    end: int
    name: str


def read_pieces(metadata: ByteArray) -> dict[str, list[Piece]]:
    """Lists the pieces in each rank's file, or none if the pickle is not as expected."""
    pieces = defaultdict(list)
    try:
        root, _ = pickles.load(metadata)
        for index, place in items_of(attributes_of(root).get("storage_data")) or []:
            file, piece = _piece(attributes_of(index), attributes_of(place))
            pieces[file].append(piece)
    except (Malformed, RecursionError):
        return {}
    return {file: sorted(set(listed)) for file, listed in pieces.items()}


def scan_shard(data: ByteArray, pieces: list[Piece]) -> ScanResult:
    """Finds the tensors in one rank's file."""
    return scan_guarded(partial(_scan_pieces, pieces), data)


def _piece(index: dict[str, Any], place: dict[str, Any]) -> tuple[str, Piece]:
    name, file = index.get("fqn"), place.get("relative_path")
    if not isinstance(name, str) or not isinstance(file, str):
        raise Malformed("a piece has no name")
    start, length = checked_sizes([place.get("offset"), place.get("length")])
    match index.get("offset"):
        case pickles.Object("torch.Size", (offsets,)) if any(checked_sizes(offsets)):
            name += "@" + ",".join(map(str, offsets))
    return file, Piece(start, start + length, name)


def _scan_pieces(pieces: list[Piece], data: ByteArray) -> ScanResult:
    found, reached = ScanResult("shard"), 0
    for start, end, name in pieces:
        if start < reached or end > len(data):
            raise Malformed("it is cut short, or is not the file that its metadata describes")
        reached, inside = end, scan(data[start:end])
        for is_inner, regions in enumerate((inside.tensors, inside.inner)):
            for own, region in regions.items():
                moved = region._replace(offset=start + region.offset)
                full = name if own == SINGLE_TENSOR_NAME else f"{name}/{own}"
                found.add(full, moved, data, is_inner=bool(is_inner))
        if inside.tensors or inside.inner:
            found.archives += [(start + first, start + last) for first, last in inside.archives]
        if inside.others or not inside.tensors:
            found.others.append(repr(name))
    return found
