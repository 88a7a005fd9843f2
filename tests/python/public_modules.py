"""The modules that tests/surface lists."""

import importlib

import pytest

HOSTS = {"flower": "flwr"} | {
    name: name for name in ("accelerate", "hivemind", "lightning", "torch", "transformers")
}


def public_module(part):
    """Skips the test if the module's host is not installed."""
    pytest.importorskip(HOSTS.get(part, "shoestring"))
    return importlib.import_module(part if part == "shoestring" else f"shoestring.{part}")
