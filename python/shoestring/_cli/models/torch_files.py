"""Files of `torch.save`. They are loaded with `weights_only`, so no code in them runs."""

import mmap
import pickle
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from shoestring import Error
from shoestring._cli.models import trees
from shoestring._cli.models.mapping import spool
from shoestring._cli.models.model import Model, Shard, Source, Storage
from shoestring._views import to_torch

_NOT_WEIGHTS = (
    "not a file of plain weights, and other pickles are never loaded; "
    "save the model's state_dict() instead"
)


def read(path: Path) -> Model:
    """Maps the tensors, unless the file is compressed or from before torch 1.6."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            root = _load(path)
    except pickle.UnpicklingError:
        raise Error(_NOT_WEIGHTS) from None
    except OSError:
        raise ValueError("it seems to be cut short") from None
    if not isinstance(root, Mapping | list | tuple):
        raise Error(_NOT_WEIGHTS)
    flat = trees.Flattening(root)
    if flat.lost and not flat.arrays:
        raise Error(_NOT_WEIGHTS)
    is_list = flat.tree[1:] == [["tensor"]] * len(root) and not isinstance(root, Mapping)
    is_plain = is_list or flat.tree == ["dict", None] + [None] * len(flat.arrays)
    shard = Shard(list(flat.arrays), tree=None if is_plain else flat.tree)
    return Model(flat.arrays, Storage([shard]), is_list, flat.lost)


def write(file: BinaryIO, shard: Shard, source: Source, folder: Path) -> None:
    """torch takes all tensors at once, so they wait in a temporary file in `folder`."""
    torch = _import_torch()
    arrays = spool(((name, source.read(name)) for name in shard.names), folder)
    root: Any = {name: to_torch(array) for name, array in arrays.items()}
    if shard.tree is not None:
        try:
            root = trees.rebuild(shard.tree, root)
        except Exception:  # The tree came in a packet, and can be wrong in any way.
            raise Error("the packet's description of this file is malformed") from None
    elif source.is_list:
        root = list(root.values())
    torch.save(root, file)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Error("this format needs torch; install it, or use .safetensors or .npz") from None
    return torch


def _load(path: Path) -> Any:
    torch = _import_torch()
    if torch.__version__ < "2.6":
        raise Error("torch before 2.6 can run code from a file even with weights only; upgrade it")

    def load(*, mapped: bool) -> Any:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)

    stand_ins = []
    if zipfile.is_zipfile(path):
        foreign = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        stand_ins = [
            (type(name, (trees.Foreign,), {}), name) for name in foreign - {"argparse.Namespace"}
        ]
    with torch.serialization.safe_globals([Namespace, *stand_ins]):
        if not _can_be_mapped(path):
            return load(mapped=False)
        try:
            return load(mapped=True)
        except RuntimeError as error:
            if "unable to mmap" not in str(error):
                raise
        # torch maps for writing, which the system refuses for a private copy larger than memory.
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            return load(mapped=True)


def _can_be_mapped(path: Path) -> bool:
    """torch would take compressed bytes as they lie, and swap big-endian ones in place."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(
            member.compress_type == zipfile.ZIP_STORED
            and (not member.filename.endswith("/byteorder") or archive.read(member) == b"little")
            for member in archive.infolist()
        )
