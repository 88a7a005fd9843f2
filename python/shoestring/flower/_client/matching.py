"""Deciding how each tensor of a trained model travels."""

from collections.abc import Mapping

from shoestring._numerics import distance
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.protocol import UPDATE_ROLES
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import (
    Tensors,
    are_comparable,
    check_finite,
    is_cropped,
    is_finite,
    is_float,
    is_same_list,
)


def match_reply(
    reply: ModelArrays, sent: Tensors, roles: Mapping[str, str], *, is_lossy: bool, is_private: bool
) -> ReplyLayout:
    """Matches the reply's tensors with those that the node was sent.

    Raises:
        NonFinite: Training has put a NaN or an infinity in a tensor that would be lossy.
    """
    tensors, matched, lossy = reply.tensors, {}, set()
    cropped = _find_cropped(tensors, sent) if is_lossy else {}
    sent = sent | cropped
    can_match = reply.form != "list" or is_same_list(tensors, sent)
    for name, start in sent.items() if can_match else ():
        values = tensors.get(name)
        if values is None or values.shape != start.shape:
            continue
        if not are_comparable(values.dtype, start.dtype):
            continue
        if is_lossy and is_float(values) and values.size > 1:
            if not is_finite(values):
                check_finite(name, values, start)
            elif is_finite(start):
                lossy.add(name)
            else:
                continue  # An observer starts infinite, so its first values must travel whole.
        matched[name] = values

    updates = {name for name in matched if roles.get(name) in UPDATE_ROLES}
    floats = {name: v for name, v in matched.items() if is_float(v) and name not in updates}
    trained = {name: values for name, values in floats.items() if roles.get(name) != "buffer"}
    # Clipping bounds the distance from the model, so a private reply keeps the model as its base.
    if not is_private and looks_like_update(trained, sent):
        updates.update(floats)
    dtypes = {name: values.dtype for name, values in matched.items()}
    shapes = {name: part.shape for name, part in cropped.items() if name in matched}
    return ReplyLayout(dtypes, frozenset(lossy), frozenset(updates), shapes)


def _find_cropped(tensors: Tensors, sent: Tensors) -> Tensors:
    """Gives the parts of the sent tensors that the node has trained, as with a lower LoRA rank.

    It gives none if the reply's smaller tensors bear no likeness to those parts.
    """
    parts = {
        name: sent[name][tuple(map(slice, values.shape))]
        for name, values in tensors.items()
        if name in sent
        and is_cropped(values.shape, sent[name].shape)
        and are_comparable(values.dtype, sent[name].dtype)
        and all(
            is_float(each) and each.size > 1 and is_finite(each) for each in (values, sent[name])
        )
    }
    own = {name: tensors[name] for name in parts}
    one, other = distance(own), distance(parts)
    overlap = (one**2 + other**2 - distance(own, parts) ** 2) / 2
    return parts if overlap >= 0.1 * one * other or not one * other else {}


def looks_like_update(trained: Tensors, sent: Tensors) -> bool:
    """Whether the tensors are less than half as far from zero as from the model."""
    return 2 * distance(trained) < distance(trained, sent)
