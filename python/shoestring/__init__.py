"""shoestring: train on a byte budget."""

import importlib
from typing import TYPE_CHECKING, Any

from shoestring._aggregator import Aggregator
from shoestring._apply import apply
from shoestring._base import Base
from shoestring._checkpoint.report import PathReport
from shoestring._errors import (
    BudgetTooSmall,
    CorruptPacket,
    Error,
    NonFinite,
    StoreError,
    Unsupported,
    WrongBase,
)
from shoestring._packet import EntryInfo, PacketInfo, fingerprint, inspect, pack, unpack
from shoestring._policy import ByName, ByRole, BySize, Choice, Indices, Policy
from shoestring._publisher import Publisher
from shoestring._sender import Sender
from shoestring._shards import own_shards, shards_in
from shoestring._sparse import Sparse
from shoestring._subscriber import Subscriber
from shoestring._update import TensorChanges, Update

if TYPE_CHECKING:
    from shoestring._checkpoint.packing import pack_path
    from shoestring._checkpoint.unpacking import unpack_path

__version__ = "0.1.0"

__all__ = [
    "Aggregator",
    "Base",
    "BudgetTooSmall",
    "ByName",
    "ByRole",
    "BySize",
    "Choice",
    "CorruptPacket",
    "EntryInfo",
    "Error",
    "Indices",
    "NonFinite",
    "PacketInfo",
    "PathReport",
    "Policy",
    "Publisher",
    "Sender",
    "Sparse",
    "StoreError",
    "Subscriber",
    "TensorChanges",
    "Unsupported",
    "Update",
    "WrongBase",
    "apply",
    "fingerprint",
    "inspect",
    "own_shards",
    "pack",
    "pack_path",
    "shards_in",
    "unpack",
    "unpack_path",
]

# These would take a third of the time of an import, and so are imported when first used.
_LATE = {"pack_path": "_checkpoint.packing", "unpack_path": "_checkpoint.unpacking"}
_MODULES = ("fl4health", "flower", "hivemind", "placement", "recompute", "summable", "torch")

# Tracebacks and pickles use the public names, so that the private modules are free to move.
for _name in {*__all__} - {*_LATE}:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> Any:
    """Imports a module, and with it any framework, only when it is asked for."""
    if name in _LATE:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
        globals()[name].__module__ = __name__
        return globals()[name]
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})
