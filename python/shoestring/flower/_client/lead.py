"""Training from the model plus the node's own residual.

A node then keeps the benefit of the work that it has not sent yet, and does not repeat it. The
reply holds only the change that training has made, so the strategy sees nothing of this.
"""

from collections.abc import Mapping

import numpy as np

from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import Tensors, cast, compute_dtype, is_finite, is_float


def is_weight(name: str, model: Tensors, roles: Mapping[str, str]) -> bool:
    """Whether the tensor may take a lead. One with no negative value may have to stay so."""
    values = model[name]
    is_trained = roles.get(name, "parameter") == "parameter" and is_float(values)
    return is_trained and bool((values.real < 0).any())


def add_lead(model: Tensors, residual: Tensors, share: float) -> Tensors:
    """Gives the tensors that have a residual, each with this share of it added."""
    led = {}
    for name, values in residual.items():
        if name in model and model[name].shape == values.shape:
            start = model[name]
            moved = cast(cast(start, compute_dtype(start.dtype)) + share * values, start.dtype)
            if is_finite(moved):
                led[name] = moved
    return led


def remove_lead(trained: Tensors, given: Tensors, sent: Tensors, layout: ReplyLayout) -> Tensors:
    """Gives the model as if training had made the same change to the one that was sent."""
    moved = {}
    for name, start in layout.lossy_base(sent).items() if given else ():
        if name in given and name not in layout.updates:
            dtype = np.promote_types(start.dtype, compute_dtype(trained[name].dtype))
            change = cast(trained[name], dtype) - cast(layout.crop(name, given[name]), dtype)
            moved[name] = np.add(change, start, out=change)
    return trained | moved
