"""What a packet says of its files. docs/format.md describes the bytes."""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shoestring._checkpoint.base.pairing import Pairing, ShardSlice, ShardSlices
from shoestring._checkpoint.base.references import Reference
from shoestring._checkpoint.errors import malformed_error
from shoestring._checkpoint.files.regions import Layout, Range, Region
from shoestring._checkpoint.model.shards import Box

_RAW_DEFLATE = -15
# The JSON may take this much, or this many times its deflated size.
_ALWAYS_ALLOWED = 16 << 20
_MOST_RATIO = 64
_FILE_MODE = 0o644


class Place(NamedTuple):
    """Where a tensor goes, as far as that can be said without its dtype and shape."""

    skipped: int  # tensors of the packet since the one that was placed before, in any file
    gap: int  # bytes since the end of the one before in this file
    strides: tuple[int, ...] | None = None
    is_big_endian: bool = False


@dataclass(frozen=True)
class File:
    """One packed file. Its plain bytes are the packet's next blob, and any wrapping follows."""

    path: str
    size: int  # of its image, if it has one
    mode: int = _FILE_MODE
    places: tuple[list[Place], list[Place]] = ([], [])  # of the model's tensors, and of companions
    uses_likely_header: bool = False  # whether its blob is coded against a safetensors header
    reference: Reference | None = None  # the file of the base that its blob is coded against
    archives: list[Range] = field(default_factory=list)  # whose checksums are to be refreshed
    methods: list[int] = field(default_factory=list)  # by which to compress its image anew
    wrapped_size: int | None = None  # if it has a wrapping

    @property
    def nbytes(self) -> int:
        """Its size on disk."""
        return self.size if self.wrapped_size is None else self.wrapped_size


@dataclass(frozen=True)
class Manifest:
    """A folder, or a lone file if `folder` is None."""

    files: list[File]
    folder: str | None = None  # the extension of its name, which is most often empty
    folders: dict[str, int] = field(default_factory=dict)  # those within it, with their modes
    links: dict[str, str] = field(default_factory=dict)
    pairing: Pairing = field(default_factory=Pairing)


class PlaceCoder:
    """Turns the regions of one part's tensors into places and back, file after file."""

    def __init__(self) -> None:
        self._next = 0
        self._used: set[int] = set()

    def places(self, regions: dict[int, Region]) -> list[Place]:
        """Encodes one file's regions, which are keyed by their tensors' indices in the packet."""
        places, end = [], 0
        for index, region in regions.items():
            gap, is_big = region.offset - end, not region.dtype.isnative
            places.append(Place(index - self._next, gap, region.strides, is_big))
            self._next, end = index + 1, region.end
        return places

    def regions(
        self, places: list[Place], layouts: Sequence[Layout], size: int
    ) -> dict[int, Region]:
        """Decodes one file's untrusted places, and checks that they lie within `size` bytes."""
        regions, end = {}, 0
        for skipped, gap, strides, is_big in places:
            index = self._next + skipped
            _require(0 <= index < len(layouts) and index not in self._used)
            dtype, shape = layouts[index]
            _require(strides is None or (len(strides) == len(shape) and 0 not in shape))
            _require(not is_big or dtype.kind in "iufc")
            region = Region(end + gap, dtype.newbyteorder() if is_big else dtype, shape, strides)
            _require(0 <= region.offset <= region.end <= size)
            self._used.add(index)
            regions[index], self._next, end = region, index + 1, region.end
        return regions


def write_manifest(manifest: Manifest) -> bytes:
    """Encodes it without the fields that have their defaults, as a small packet has few bytes."""
    pairing = manifest.pairing
    optional = {
        "folder": manifest.folder,
        "base": pairing.model,
        "cuts": pairing.model_cuts,
        "companion_cuts": pairing.companion_cuts,
    }
    fields = {
        "files": [_file_to_json(file) for file in manifest.files],
        **{name: value for name, value in optional.items() if value is not None},
        **_set_only(folders=manifest.folders, links=manifest.links, twins=pairing.groups),
    }
    text = json.dumps(fields, separators=(",", ":")).encode()
    deflated = _deflate(text, zlib.Z_DEFAULT_STRATEGY)
    return deflated if len(text) <= _limit_for(deflated) else _deflate(text, zlib.Z_HUFFMAN_ONLY)


def is_first_manifest(manifest: bytes) -> bool:
    """Whether the manifest is in the first release's format, which `first_manifest` reads."""
    try:
        return zlib.decompressobj(_RAW_DEFLATE).decompress(manifest, 1) != b"{"
    except zlib.error:
        return True


def read_manifest(manifest: bytes) -> Manifest:
    """Takes untrusted bytes. No path that it gives leads out of the folder, or through a link."""
    try:
        inflater = zlib.decompressobj(_RAW_DEFLATE)
        text = inflater.decompress(manifest, _limit_for(manifest) + 1)
        _require(inflater.eof and not inflater.unused_data and len(text) <= _limit_for(manifest))
        fields = json.loads(text)
        files = [_file_from_json(**file) for file in fields.pop("files")]
        pairing = _pairing_from_json(fields)
        found = Manifest(files, **fields, pairing=pairing)
        _check(found)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error):
        raise malformed_error() from None
    return found


def _file_to_json(file: File) -> dict[str, Any]:
    model, companions = (
        [place[:2] if place[2:] == (None, False) else place for place in places]
        for places in file.places
    )
    return {
        "path": file.path,
        "size": file.size,
        **({} if file.mode == _FILE_MODE else {"mode": file.mode}),
        **_set_only(
            model=model, companions=companions, primed=file.uses_likely_header, like=file.reference
        ),
        **_set_only(zips=file.archives, methods=file.methods, wrapped=file.wrapped_size),
    }


def _file_from_json(path: str, size: int, mode: int = _FILE_MODE, **rest: Any) -> File:
    like, wrapped = rest.pop("like", None), rest.pop("wrapped", None)
    model, companions = (
        [_place(*p) for p in rest.pop(part, [])] for part in ("model", "companions")
    )
    file = File(
        path,
        _count(size),
        _count(mode, 0o777),
        (model, companions),
        bool(rest.pop("primed", False)),
        None if like is None else Reference(_text(like[0]), _count(like[1]), _text(like[2])),
        [(_count(start, end), _count(end, size)) for start, end in rest.pop("zips", [])],
        [_count(method, 0xFFFF) for method in rest.pop("methods", [])],
        None if wrapped is None else _count(wrapped),
    )
    _require(not rest and sum(end - start for start, end in file.archives) <= size)
    return file


def _pairing_from_json(fields: dict[str, Any]) -> Pairing:
    """Reads the pairing, and removes its keys from `fields`."""
    model = fields.pop("base", None)
    return Pairing(
        None if model is None else [_text(name) for name in model],
        {group: _text(match) for group, match in fields.pop("twins", {}).items()},
        _cuts_from_json(fields.pop("cuts", None)),
        _cuts_from_json(fields.pop("companion_cuts", None)),
    )


def _cuts_from_json(listed: Any) -> ShardSlices:
    if listed is None:
        return None
    cuts = {}
    for name, (whole, (offsets, shape)) in listed.items():
        _require(isinstance(whole, str) and len(offsets) == len(shape) > 0)
        cuts[name] = ShardSlice(whole, Box(tuple(map(_count, offsets)), tuple(map(_count, shape))))
    return cuts


def _place(skipped: int, gap: int, strides: Any = None, is_big_endian: bool = False) -> Place:
    _require(type(skipped) is int and type(gap) is int)
    checked = None if strides is None else tuple(map(_count, strides))
    return Place(skipped, gap, checked, bool(is_big_endian))


def _check(manifest: Manifest) -> None:
    paths = [*(file.path for file in manifest.files), *manifest.folders, *manifest.links]
    _require(len(set(paths)) == len(paths))
    for path in paths:
        folder, slash, name = _text(path).rpartition("/")
        _require(name not in ("", ".", "..") and (not slash or folder in manifest.folders))
    _require(all(_count(mode, 0o777) >= 0 for mode in manifest.folders.values()))
    _require(all(map(_text, manifest.links.values())))
    if manifest.folder is None:
        _require(len(paths) == len(manifest.files) == 1)
    else:
        _text(manifest.folder)


def _text(value: Any) -> str:
    """Accepts only text that could be a path."""
    _require(isinstance(value, str) and b"\0" not in os.fsencode(value))
    return str(value)


def _count(value: Any, most: int = 1 << 62) -> int:
    _require(type(value) is int and 0 <= value <= most)
    return int(value)


def _require(condition: object) -> None:
    if not condition:
        raise malformed_error()


def _set_only(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def _limit_for(deflated: bytes) -> int:
    return max(_ALWAYS_ALLOWED, _MOST_RATIO * len(deflated))


def _deflate(text: bytes, strategy: int) -> bytes:
    deflater = zlib.compressobj(9, wbits=_RAW_DEFLATE, strategy=strategy)
    return deflater.compress(text) + deflater.flush()
