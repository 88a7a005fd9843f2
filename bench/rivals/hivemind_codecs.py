"""hivemind's codecs of 8 and 16 bits."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
from hivemind.proto.runtime_pb2 import CompressionType

from rivals.coded import Coded, Encode
from shoestring._demo.network import Weights

warnings.filterwarnings("ignore", module="hivemind")


def encode(update: Weights, codec: str) -> Coded:
    """Takes the codec by hivemind's name for it."""
    messages = {
        name: serialize_torch_tensor(torch.from_numpy(array), getattr(CompressionType, codec))
        for name, array in update.items()
    }
    return Coded(
        sum(len(message.buffer) for message in messages.values()),
        lambda: {name: deserialize_torch_tensor(m).numpy() for name, m in messages.items()},
    )


def sweep(update: Weights) -> Iterator[Encode]:
    """Gives UNIFORM_8BIT, then FLOAT16."""
    return (partial(encode, update, codec) for codec in ("UNIFORM_8BIT", "FLOAT16"))
