"""Hugging Face's folders: shards, an index of them, and small files such as the configuration."""

import dataclasses
import json
import os
from pathlib import Path, PurePosixPath

from shoestring import Error
from shoestring._cli.models.formats import read_shard
from shoestring._cli.models.model import Array, Model, Shard, Storage
from shoestring._quantities import format_size

INDEX_SUFFIX = ".index.json"
MOST_OTHER_BYTES = 64 << 20
_MOST_OTHER_FILES = 200
_LONGEST_PATH = 1024

# The first of these that matches tells where the tensors are, in the order that transformers tries.
_WEIGHTS = (
    "model.safetensors",
    f"model.safetensors{INDEX_SUFFIX}",
    f"*.safetensors{INDEX_SUFFIX}",
    "*.safetensors",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX_SUFFIX}",
    "*_model.bin",
)


def read_folder(folder: Path, index: Path | None = None) -> Model:
    """Reads the shards that the index lists, or else those that look like the weights."""
    paths = [index] if index else _find_weights(folder)
    listed = _read_index(paths[0]) if paths[0].name.endswith(INDEX_SUFFIX) else {}
    arrays: dict[str, Array] = {}
    shards: list[Shard] = []
    lost: list[str] = []
    for file in sorted(set(listed.values())) or [path.name for path in paths]:
        part = read_shard(folder / file)
        if twice := part.arrays.keys() & arrays.keys():
            raise Error(
                f"{folder / file}: tensor {min(twice)!r} is in another file too; give one file"
            )
        arrays |= part.arrays
        shards.append(dataclasses.replace(part.storage.shards[0], file=file))
        lost += part.lost
    if absent := listed.keys() - arrays.keys():
        name = min(absent)
        raise Error(f"{paths[0]}: it lists tensor {name!r}, which {listed[name]} lacks")
    files = _read_others(folder, {shard.file for shard in shards}, lost)
    return Model(arrays, Storage(shards, files), lost=lost)


def stays_inside(name: str) -> bool:
    """Says whether this is a plain path within a folder, with no hidden part such as .git."""
    is_plain = len(name) <= _LONGEST_PATH and name.isprintable() and "\\" not in name
    return is_plain and all(part and not part.startswith(".") for part in name.split("/"))


def _find_weights(folder: Path) -> list[Path]:
    for pattern in _WEIGHTS:
        if paths := sorted(folder.glob(pattern)):
            if len(paths) > 1 and pattern.endswith(INDEX_SUFFIX):
                raise Error(f"{folder}: it has several indexes; give one, such as {paths[0]}")
            return paths
    raise Error(f"{folder}: this folder has no .safetensors file and no pytorch_model.bin")


def _read_index(path: Path) -> dict[str, str]:
    try:
        listed: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
        is_valid = bool(listed) and all(map(stays_inside, listed.values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise Error(f"{path}: not JSON with a weight_map from tensors to files in its folder")
    return listed


def _read_others(folder: Path, shards: set[str], lost: list[str]) -> dict[str, bytes]:
    """Takes indexes and then the smallest files first, and adds to `lost` what it leaves."""
    sizes = {}

    def skip(error: OSError) -> None:
        lost.append(f"{error.filename!r} ({error.strerror})")

    for parent, folders, names in os.walk(folder, onerror=skip):
        inside = PurePosixPath(Path(parent).relative_to(folder))
        for name in [name for name in folders if name[0] == "." or Path(parent, name).is_symlink()]:
            folders.remove(name)
            lost.append(f"the folder {str(inside / name)!r}")
        for name in sorted({str(inside / name) for name in names} - shards):
            if stays_inside(name) and not name.endswith(".shoe") and (folder / name).is_file():
                sizes[name] = (folder / name).stat().st_size
            else:
                lost.append(f"the file {name!r}")

    files: dict[str, bytes] = {}
    room = MOST_OTHER_BYTES
    for name in sorted(
        sizes, key=lambda name: (not name.endswith(INDEX_SUFFIX), sizes[name], name)
    ):
        if sizes[name] <= room and len(files) < _MOST_OTHER_FILES:
            files[name] = (folder / name).read_bytes()
            room -= sizes[name]
        else:
            lost.append(f"the file {name!r} ({format_size(sizes[name])})")
    return files
