"""Flower with packets in both directions: add `compression_mod()`, and wrap with `Compressed`."""

import importlib.util

if importlib.util.find_spec("flwr") is None:
    raise ModuleNotFoundError("shoestring.flower needs Flower: pip install flwr", name="flwr")

from shoestring.flower._client.mod import compression_mod
from shoestring.flower._compressed import Compressed
from shoestring.flower._legacy.client import CompressedClient
from shoestring.flower._wire.records import from_record, to_record

__all__ = ["Compressed", "CompressedClient", "compression_mod", "from_record", "to_record"]
