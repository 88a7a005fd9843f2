"""Averaging a model's buffers exactly. Those that have not changed take a few bytes."""

import torch

import shoestring
from shoestring import Aggregator, Error
from shoestring.torch._channel import Channel

_PACKET, _FAILURE = b"P", b"F"


def buffers_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Leaves out those that are not in the state dict, which are caches."""
    persistent = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def mean_of(
    buffers: dict[str, torch.Tensor], last: dict[str, torch.Tensor], channel: Channel
) -> dict[str, torch.Tensor]:
    """Gives the mean over ranks, given the last one. If it raises, it does on all ranks."""
    if not last:
        return {}
    try:
        own = _PACKET + shoestring.pack(buffers, last)
    except Error as error:
        own = _FAILURE + str(error).encode()
    total = Aggregator(last)
    for rank, message in enumerate(channel.gather(own)):
        try:
            if message[:1] == _FAILURE:
                raise Error(message[1:].decode(errors="replace"))
            total.add(message[1:])
        except Error as error:
            raise type(error)(f"the buffers of rank {rank}: {error}") from None
    return total.finish()
