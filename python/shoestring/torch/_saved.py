"""Checking a state dict before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

import torch

from shoestring import Error, NonFinite, Unsupported
from shoestring._views import local


def labelled(kind: str, version: int = 1, **fields: Any) -> dict[str, Any]:
    """Gives a state dict that says what it is. It holds only what `torch.load` takes by default."""
    return {"shoestring": kind, "version": version, **fields}


def check_label(kind: str, state: Any, newest: int = 1) -> None:
    """Raises unless `labelled` has made the state for this kind."""
    if not isinstance(state, Mapping) or state.get("shoestring") != kind:
        raise Error(f"this is not the state dict of a shoestring.torch.{kind}")
    if state.get("version") not in range(1, newest + 1):
        raise Unsupported("this state dict needs a newer shoestring")


def check_tensors(
    field: str, state: Mapping[str, Any], like: Mapping[str, torch.Tensor]
) -> Mapping[str, torch.Tensor]:
    """Gives the field's tensors, if they have these names and shapes."""
    tensors = state.get(field)
    if not isinstance(tensors, Mapping):
        raise Error(f"the state dict has no {field}")
    if odd := tensors.keys() ^ like.keys():
        raise Error(f"only one of the saved {field} and this model has {min(map(repr, odd))}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.shape != like[name].shape:
            raise Error(f"{name!r} of the saved {field} is not of shape {tuple(like[name].shape)}")
        if not local(tensor).isfinite().all():
            raise NonFinite(f"{name!r} of the saved {field} holds a NaN or an infinity")
    return tensors
