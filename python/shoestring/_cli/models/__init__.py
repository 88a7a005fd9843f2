"""Models in files and folders, read and written a tensor at a time."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from shoestring import Error
from shoestring._cli.models import formats
from shoestring._cli.models.folders import INDEX_SUFFIX, read_folder
from shoestring._cli.models.model import Model, Shard, Source, Storage
from shoestring._cli.models.trees import beside_tensors
from shoestring._cli.options import about
from shoestring._cli.terminal import note
from shoestring._output import check_folder_output, check_output, creating_folder, replacing


def read_model(path: Path) -> Model:
    """Takes a file, a folder, or a folder's index."""
    if path.is_dir():
        return read_folder(path)
    if path.name.endswith(INDEX_SUFFIX):
        return read_folder(path.parent, path)
    return formats.read_shard(path)


def read_base(path: Path | None) -> Model | None:
    """As `read_model`, for an optional one."""
    return None if path is None else read_model(path)


def files_of(path: Path | None, model: Model | None) -> list[Path]:
    """Gives the files in a folder that belong to the model."""
    if path is None or model is None or not model.storage.is_folder:
        return []
    folder = path if path.is_dir() else path.parent
    names = [*(shard.file for shard in model.storage.shards), *model.storage.files]
    return [folder / name for name in names]


def write_like(path: Path, base: Model | None, base_path: Path | None, source: Source) -> None:
    """Writes tensors that come with no word on their storage as their base is, and says so."""
    if base and base.lost and base_path and path.exists() and path.samefile(base_path):
        raise Error(f"cannot write {path}: it is the base, which would lose {base.lost[0]}")
    lost = write_borrowing(path, base.storage if base else None, "the base", source)
    note(f"{path} lacks", lost + (base.lost if base else []))


def write_borrowing(path: Path, lent: Storage | None, lender: str, source: Source) -> list[str]:
    """As `write_model`, with another model's storage as far as that fits. It notes what it took."""
    names = list(source.layouts)
    storage = Storage([Shard(names, lent.metadata if lent else {})])
    if lent and set(lent.names) == set(names):
        storage = lent
    lost = write_model(path, storage, source)
    taken, unwritten = dict.fromkeys(_beside_tensors(storage)), set(lost)
    note(f"taken from {lender}", [item for item in taken if item not in unwritten])
    return lost + [item for item in _beside_tensors(lent or storage) if item not in taken]


def check_packet_output(path: Path, *, keep: Iterable[Path | None]) -> None:
    """Fails before any long work if no packet can be written to `path`, or it would be a loss."""
    check_output(path, keep=keep)
    if formats.is_named_as_model(path) and path.exists():
        raise Error(f"cannot write {path}: a packet would replace what is named like a model")


def check_model_output(path: Path, *, may_be_folder: bool, keep: Iterable[Path | None]) -> None:
    """Fails before any long work if no model can be written to `path`."""
    if path.is_dir() or (may_be_folder and not formats.is_named_as_model(path)):
        check_folder_output(path)
        return
    check_output(path, keep=keep)
    with about(path):
        formats.format_of(path)


def is_folder_output(path: Path) -> bool:
    """Says so of a path that has passed `check_model_output`."""
    return path.is_dir() or not formats.is_named_as_model(path)


def write_model(path: Path, storage: Storage, source: Source) -> list[str]:
    """Writes whole or not at all, and names what the output could not hold."""
    scratch = path if path.is_dir() else path.resolve().parent
    if not is_folder_output(path):
        shard, lost = _merged(storage)
        with replacing(path) as file:
            formats.write_shard(file, path, shard, source, scratch)
        return lost + formats.lost_in(path, shard)

    shards = [
        dataclasses.replace(shard, file=shard.file or "model.safetensors")
        for shard in storage.shards
    ]
    with creating_folder(path) as create:
        for shard in shards:
            formats.write_shard(create(shard.file), path / shard.file, shard, source, scratch)
        for name, content in storage.files.items():
            create(name).write(content)
    return [item for shard in shards for item in formats.lost_in(Path(shard.file), shard)]


def _other_files(storage: Storage) -> list[str]:
    return [f"the file {name!r}" for name in storage.files if not name.endswith(INDEX_SUFFIX)]


def _beside_tensors(storage: Storage) -> list[str]:
    parts = [part for shard in storage.shards for part in beside_tensors(shard.tree)]
    return [*(f"the metadata {key!r}" for key in storage.metadata), *parts, *_other_files(storage)]


def _merged(storage: Storage) -> tuple[Shard, list[str]]:
    lost = _other_files(storage)
    if len(storage.shards) == 1:
        return storage.shards[0], lost
    metadata = storage.metadata
    for shard in storage.shards:
        differing = (key for key, value in shard.metadata.items() if value != metadata[key])
        lost += [f"the metadata {key!r} of {shard.file}" for key in differing]
        lost += [f"{part} of {shard.file}" for part in beside_tensors(shard.tree)]
    return Shard(storage.names, metadata), lost
