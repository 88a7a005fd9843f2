"""Averaging exactly what a model holds beside its trained parameters."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from itertools import compress

import numpy as np
import torch

import shoestring
from shoestring import Aggregator, Error, NonFinite
from shoestring._numerics import average
from shoestring._views import is_sharded, local
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.sites import regions_of

_Tensors = dict[str, torch.Tensor]
_PACKET, _FAILURE = b"P", b"F"


def buffers_of(model: torch.nn.Module) -> _Tensors:
    """Gives copies, since torch can no longer resize a tensor that NumPy has seen.

    It leaves out those that are not in the state dict, which are caches. A wrapper may rename what
    it holds there, so they are told by identity.
    """
    persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
    buffers = model.named_buffers()
    return {name: local(own).detach().clone() for name, own in buffers if id(own) in persistent}


def checksums_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """To tell which have changed, without keeping a copy."""
    return {name: shoestring.fingerprint([local(tensor)]) for name, tensor in tensors.items()}


def start_as_the_first_rank(
    model: torch.nn.Module, parameters: Mapping[str, torch.Tensor], channel: Channel
) -> None:
    """Gives all ranks the first one's parameters and buffers. Only those that differ are sent."""
    buffers = buffers_of(model)
    tensors = {**parameters, **buffers}
    layout = [
        (name, own.dtype, own.shape, own.requires_grad, is_sharded(own))
        for name, own in tensors.items()
    ]
    channel.check_same("their models", layout)
    if regions := regions_of(tensors):
        hint = "their shards; give as `group` the ranks that hold the same shard at all sites"
        channel.check_same(hint, regions)
    checksums = "".join(checksums_of(tensors).values()).encode()
    if len(set(channel.gather(hashlib.sha256(checksums).digest()))) == 1:
        return
    everyones = np.stack([np.frombuffer(each, np.uint8) for each in channel.gather(checksums)])
    differs = (everyones != everyones[0]).reshape(channel.ranks, len(tensors), -1).any(axis=(0, 2))
    for name in compress(tensors, differs):
        first = local(tensors[name]).detach().to_dense().contiguous()
        channel.broadcast(first)
        if name in buffers:
            overwrite(model, name, first)
        else:
            local(parameters[name]).detach().copy_(first)


def average_exactly(
    tensors: _Tensors, last: _Tensors, channel: Channel, *, leaves_out_nan: bool = False
) -> _Tensors:
    """Gives the means over ranks, given the last ones. If it raises, it does on all ranks.

    A tensor travels as its difference from the last mean, which takes a few bytes if there is none.
    It travels whole if that mean is missing, has another shape or is not finite, as it is for a
    quantizer's observer that has seen nothing yet. Then only the ranks that changed it count.
    A new NaN raises `NonFinite`, unless it is to be left out of the mean.
    """
    tensors = {name: tensor.to_dense() for name, tensor in tensors.items()}
    base = {name: tensor for name, tensor in last.items() if _is_finite(tensor)}
    plain = {name: own for name, own in tensors.items() if _is_like(own, base.get(name))}
    whole = {
        name: own
        for name, own in tensors.items()
        if name not in plain and not _is_equal(own, last.get(name))
    }
    total, sent = Aggregator(base, framework="torch"), defaultdict(list)
    present: set[str | None] = set()
    packets = zip(_gather(plain, base, channel), _gather(whole, None, channel), strict=True)
    for rank, (differences, values) in enumerate(packets):
        try:
            total.add(differences)
            present.update(entry.name for entry in shoestring.inspect(differences, base).entries)
        except Error as error:
            raise type(error)(f"the buffers of rank {rank}: {error}") from None
        for name, tensor in shoestring.unpack(values, framework="torch").items():
            sent[name].append(tensor)
    # What no rank has sent is gone from the model, or was never in it.
    means = {name: mean for name, mean in total.finish().items() if name in present}
    for name, each in sent.items():
        means[name] = _average_whole(name, each, leaves_out_nan or _has_nan(last.get(name)))
    return means


@torch.no_grad()
def overwrite(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    """Sets a parameter or a buffer, in place if there is one."""
    *path, leaf = name.split(".")
    module = model
    for part in path:  # A scripted module has no `get_submodule`.
        module = getattr(module, part)
    if (own := local(getattr(module, leaf, None))) is None:
        module.register_buffer(leaf, value.to(next(model.parameters()).device, copy=True))
    elif own.is_sparse or 0 in own.stride():  # It has no room for just any values.
        if not _is_equal(own, value):
            setattr(
                module,
                leaf,
                value.to(own.device).to_sparse()
                if own.is_sparse
                else value.to(own.device, copy=True),
            )
    else:
        (own if own.shape == value.shape else own.resize_(value.shape)).copy_(value)


def _gather(tensors: _Tensors, base: _Tensors | None, channel: Channel) -> list[bytes]:
    try:
        own = _PACKET + shoestring.pack(tensors, base)
    except Error as error:
        own = _FAILURE + str(error).encode()
    messages = channel.gather(own)
    for rank, message in enumerate(messages):
        if message[:1] == _FAILURE:
            raise Error(f"the buffers of rank {rank}: {message[1:].decode(errors='replace')}")
    return [message[1:] for message in messages]


def _average_whole(name: str, tensors: list[torch.Tensor], may_have_nan: bool) -> torch.Tensor:
    """An infinity or a NaN that stands for no value yet stays only where no rank has one."""
    first = tensors[0]
    if not all(_is_like(tensor, first) for tensor in tensors):
        raise Error(f"the ranks have given {name!r} different shapes or dtypes")
    if not may_have_nan and any(map(_has_nan, tensors)):
        raise NonFinite(f"{name!r} holds a NaN on some rank")
    return average(tensors)


def _has_nan(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and bool(tensor.isnan().any())


def _is_finite(tensor: torch.Tensor) -> bool:
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return bool((tensor.float() if is_float8 else tensor).isfinite().all())


def _is_like(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and (tensor.dtype, tensor.shape) == (other.dtype, other.shape)


def _is_equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and shoestring.fingerprint([tensor]) == shoestring.fingerprint([other])
