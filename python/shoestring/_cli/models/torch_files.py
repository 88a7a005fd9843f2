"""Files of `torch.save`. They are loaded with `weights_only`, so no code in them runs."""

import mmap
import pickle
import warnings
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from shoestring import Error
from shoestring._cli.models import trees
from shoestring._cli.models.mapping import spool
from shoestring._cli.models.model import Model, Shard, Source, Storage
from shoestring._views import is_torch, to_torch

_NOT_WEIGHTS = (
    "not a file of plain weights, and other pickles are never loaded; "
    "save the model's state_dict() with torch.save's defaults"
)


def read(path: Path) -> Model:
    """Maps the tensors, unless the file is compressed or from before torch 1.6."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        root = _load(path)
    if not isinstance(root, Mapping | list | tuple):
        raise Error(_NOT_WEIGHTS)
    flat = trees.Flattening(root)
    if flat.lost and not flat.arrays:
        raise Error(_NOT_WEIGHTS)
    is_list = not isinstance(root, Mapping) and all(map(is_torch, root))
    count = len(flat.arrays)
    flat_trees = (["dict", None, *[None] * count], ["list", *[["tensor"]] * count])
    shard = Shard(list(flat.arrays), tree=None if flat.tree in flat_trees else flat.tree)
    return Model(flat.arrays, Storage([shard]), is_list, flat.lost)


def write(file: BinaryIO, shard: Shard, source: Source, folder: Path) -> None:
    """torch takes all tensors at once, so they wait in a temporary file in `folder`."""
    torch = _import_torch()
    arrays = spool(((name, source.read(name)) for name in shard.names), folder)
    if shard.tree is None:
        tensors = {name: to_torch(array) for name, array in arrays.items()}
        root = list(tensors.values()) if source.is_list else tensors
    else:
        try:
            root = trees.rebuild(shard.tree, arrays)
        except Exception:  # The tree came in a packet, and can be wrong in any way.
            raise Error("the packet's description of this file is malformed") from None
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

    foreign = []
    try:
        if is_zip := zipfile.is_zipfile(path):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
            return _load_mapped(path) if is_zip and _can_be_mapped(path) else _load_safely(path)
    except pickle.UnpicklingError:
        culprits = f" (it has {', '.join(sorted(foreign)[:5])})" if foreign else ""
        raise Error(_NOT_WEIGHTS + culprits) from None
    except OSError:
        raise ValueError("it seems to be cut short") from None


def _stand_in(name: str) -> type:
    if name == "argparse.Namespace":
        return Namespace
    if name.lower().endswith("dict"):  # torch fills no mapping of any other class than its own few
        return type(name, (), {"__new__": lambda *_arguments: OrderedDict()})
    return type(name, (trees.Foreign,), {})


def _load_safely(path: Path, *, mapped: bool = False) -> Any:
    return _import_torch().load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _load_mapped(path: Path) -> Any:
    try:
        return _load_safely(path, mapped=True)
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
    # torch maps for writing, which the system refuses for a private copy larger than memory.
    with _import_torch().serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return _load_safely(path, mapped=True)


def _can_be_mapped(path: Path) -> bool:
    """torch would take compressed bytes as they lie, and swap big-endian ones in place."""
    with zipfile.ZipFile(path) as archive:
        return all(
            member.compress_type == zipfile.ZIP_STORED
            and (not member.filename.endswith("/byteorder") or archive.read(member) == b"little")
            for member in archive.infolist()
        )
