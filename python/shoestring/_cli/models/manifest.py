"""A model's `Storage` as bytes in its packet. docs/format.md describes them."""

import hashlib
import io
import json
import zlib
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from shoestring import CorruptPacket, Unsupported
from shoestring._arguments import text_of
from shoestring._cli.models import trees
from shoestring._cli.models.folders import MOST_OTHER_BYTES, stays_inside
from shoestring._cli.models.formats import is_named_as_model
from shoestring._cli.models.model import Shard, Storage

_RAW_DEFLATE = -15
_MOST_BYTES = 4 * MOST_OTHER_BYTES
_MOST_JSON_BYTES = 16 << 20
_MOST_PATHS = 1 << 16
# Files this small travel even if the base has them, since they differ between copies of one base.
_SMALL_FILE = 4096


def write_manifest(storage: Storage, base: Storage | None) -> bytes:
    """Gives nothing for a file that is only tensors, unless it would be taken to be as its base."""
    if all(each.shards == [Shard(each.names)] for each in (storage, base) if each):
        return b""
    shards = [[len(each.names), each.metadata, each.tree, each.file] for each in storage.shards]
    files: dict[str, int | str] = {}
    contents = []
    for name, content in storage.files.items():
        if base and len(content) > _SMALL_FILE and base.files.get(name) == content:
            files[name] = _digest(content)
        else:
            files[name] = len(content)
            contents.append(content)
    text = json.dumps([shards, files], separators=(",", ":")).encode()
    if len(text) > _MOST_JSON_BYTES:
        raise Unsupported("the metadata and plain values beside the tensors take over 16 MiB")
    if len(shards) + len(files) > _MOST_PATHS:
        raise Unsupported(f"the folder has over {_MOST_PATHS:,} files")
    deflater = zlib.compressobj(9, wbits=_RAW_DEFLATE)
    return deflater.compress(b"".join([text, b"\n", *contents])) + deflater.flush()


def read_manifest(
    manifest: bytes, names: list[str], base: Storage | None
) -> tuple[Storage, list[str]]:
    """Takes untrusted bytes. Also names the files that were left to the base, which lacks them."""
    try:
        return _read(manifest, names, base.files if base else {})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error):
        raise CorruptPacket("the packet's description of its files is malformed") from None


def _read(manifest: bytes, names: list[str], known: dict[str, bytes]) -> tuple[Storage, list[str]]:
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    data = io.BytesIO(inflater.decompress(manifest, _MOST_BYTES))
    _require((line := data.readline(_MOST_JSON_BYTES + 1)).endswith(b"\n"))
    listed_shards, listed_files = json.loads(line)
    _require(len(listed_shards) + len(listed_files) <= _MOST_PATHS)
    unassigned = iter(names)
    shards = [Shard(list(islice(unassigned, count)), *rest) for count, *rest in listed_shards]
    files, missing = {}, []
    for name, size in listed_files.items():
        if not isinstance(size, str):
            _require(0 <= size <= _MOST_BYTES)
            files[name] = data.read(size)
            _require(len(files[name]) == size)
        elif name in known and _digest(known[name]) == size:
            files[name] = known[name]
        else:
            missing.append(name)

    storage = Storage(shards, files)
    _require(inflater.eof and not data.read() and storage.names == names)
    for shard in shards:
        _require(all(text == text_of(text) for item in shard.metadata.items() for text in item))
        trees.beside_tensors(shard.tree)  # raises if it cannot be walked
    if storage.is_folder:
        paths = [*(shard.file for shard in shards), *listed_files]
        _require(all(map(stays_inside, paths)))
        # No path is another one, or a folder of it. With its slash it would sort just before that.
        ordered = sorted(path + "/" for path in paths)
        _require(not any(later.startswith(path) for path, later in pairwise(ordered)))
        _require(all(is_named_as_model(Path(shard.file)) for shard in shards))
    else:
        _require(len(shards) == 1 and not listed_files)
    return storage, missing


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
