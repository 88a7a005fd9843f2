"""The first release's manifest, which says how to write a packet's tensors anew.

Nothing writes these any more, but they must always open. docs/format.md describes them.
"""

import hashlib
import io
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from shoestring._arguments import text_of
from shoestring._checkpoint.errors import malformed_error
from shoestring._checkpoint.files.regions import Array
from shoestring._checkpoint.model.contents import Contents
from shoestring._checkpoint.model.weights import INDEX_SUFFIX
from shoestring._checkpoint.packet import first_trees
from shoestring._checkpoint.writing import formats
from shoestring._checkpoint.writing.sources import Source
from shoestring._errors import WrongBase

_RAW_DEFLATE = -15
_MOST_BYTES = 256 << 20
_MOST_JSON_BYTES = 16 << 20
_MOST_PATHS = 1 << 16
_LONGEST_PATH = 1024


@dataclass(frozen=True)
class Shard:
    """One file of tensors."""

    entries: slice  # of the packet's
    metadata: dict[str, str]
    tree: Any  # of a torch file that is more than a flat dict or list
    file: str  # its name, if it is in a folder

    def write(self, file: BinaryIO, path: Path, source: Source) -> list[str]:
        """Takes the format from `path`, and names what that could not hold."""
        arrange = None if self.tree is None else partial(_rebuild, self.tree)
        lost = formats.write_tensors(
            file, path, source, list(source.layouts)[self.entries], self.metadata, arrange
        )
        is_kept = formats.kind_named_by(path) == "torch"
        return lost + ([] if is_kept else first_trees.beside_tensors(self.tree))


@dataclass(frozen=True)
class FirstManifest:
    """All of a model but its tensors."""

    shards: list[Shard]
    files: dict[str, bytes | str]  # the others in a folder, or the digests of those in the base

    @property
    def is_folder(self) -> bool:
        """Whether the shards have names."""
        return bool(self.shards[0].file)

    def write_file(self, file: BinaryIO, path: Path, source: Source) -> list[str]:
        """Joins all shards, and names what the file could not hold."""
        lost = [f"the file {name!r}" for name in self.files if not name.endswith(INDEX_SUFFIX)]
        if len(self.shards) == 1:
            return lost + self.shards[0].write(file, path, source)
        metadata = dict(item for shard in self.shards[::-1] for item in shard.metadata.items())
        for shard in self.shards:
            differing = (key for key, value in shard.metadata.items() if value != metadata[key])
            lost += [f"the metadata {key!r} of {shard.file}" for key in differing]
            lost += [f"{part} of {shard.file}" for part in first_trees.beside_tensors(shard.tree)]
        return lost + Shard(slice(None), metadata, None, "").write(file, path, source)

    def write_folder(
        self, create: Callable[[str], BinaryIO], path: Path, source: Source, base: Contents | None
    ) -> list[str]:
        """Writes each file through `create`, and names what they could not hold."""
        for name, content in self.files.items():
            create(name).write(
                content if isinstance(content, bytes) else _from_base(name, content, base)
            )
        names = [shard.file or "model.safetensors" for shard in self.shards]
        return [
            item
            for shard, name in zip(self.shards, names, strict=True)
            for item in shard.write(create(name), path / name, source)
        ]


def read_first_manifest(manifest: bytes, count: int) -> FirstManifest:
    """Takes untrusted bytes, and the number of the packet's tensors."""
    try:
        return _read(manifest, count)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error):
        raise malformed_error() from None


def _read(manifest: bytes, count: int) -> FirstManifest:
    inflater = zlib.decompressobj(_RAW_DEFLATE)
    data = io.BytesIO(inflater.decompress(manifest, _MOST_BYTES))
    _require((line := data.readline(_MOST_JSON_BYTES + 1)).endswith(b"\n"))
    listed_shards, listed_files = json.loads(line)
    _require(len(listed_shards) + len(listed_files) <= _MOST_PATHS)
    shards, assigned = [], 0
    for own, *rest in listed_shards:
        _require(isinstance(own, int) and own >= 0)
        shards.append(Shard(slice(assigned, assigned := assigned + own), *rest))
    files: dict[str, bytes | str] = {}
    for name, size in listed_files.items():
        _require(isinstance(size, str) or 0 <= size <= _MOST_BYTES)
        files[name] = size if isinstance(size, str) else data.read(size)
        _require(isinstance(size, str) or len(files[name]) == size)

    found = FirstManifest(shards, files)
    _require(inflater.eof and not data.read() and assigned >= count)
    for shard in shards:
        _require(all(text == text_of(text) for item in shard.metadata.items() for text in item))
        first_trees.beside_tensors(shard.tree)  # raises if it cannot be walked
    if found.is_folder:
        paths = [*(shard.file for shard in shards), *listed_files]
        _require(all(map(_stays_inside, paths)))
        # No path is another one, or a folder of it. With its slash it would sort just before that.
        ordered = sorted(path + "/" for path in paths)
        _require(not any(later.startswith(path) for path, later in pairwise(ordered)))
        _require(all(formats.kind_named_by(Path(shard.file)) for shard in shards))
    else:
        _require(len(shards) == 1 and not listed_files)
    return found


def _stays_inside(name: str) -> bool:
    is_plain = len(name) <= _LONGEST_PATH and name.isprintable() and "\\" not in name
    return is_plain and all(part and not part.startswith(".") for part in name.split("/"))


def _from_base(name: str, digest: str, base: Contents | None) -> bytes:
    if base and base.is_folder and (base.root / name).is_file():
        content = base.map(name).tobytes()
        if hashlib.sha256(content).hexdigest()[:16] == digest:
            return content
    raise WrongBase(f"wrong base: it lacks the file {name!r} as it was when the packet was made")


def _rebuild(tree: Any, arrays: dict[str, Array]) -> Any:
    try:
        return first_trees.rebuild(tree, arrays)
    except Exception:  # The tree came in a packet, and can be wrong in any way.
        raise malformed_error() from None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
