"""Rounding to 16-bit floats so that small changes still add up."""

import zlib

import torch


def add_and_give_rest(weights: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """Adds in place, and gives what rounding to the weights' dtype has left out."""
    before = weights.to(update.dtype, copy=True)
    return before.sub_(weights.add_(update)).add_(update)


def round_into(narrow: torch.Tensor, values: torch.Tensor, *seed: object) -> None:
    """Rounds finite values up or down to bfloat16 at random, so that each is right on average.

    The draws depend only on the text of `seed` and on the kind of device.
    """
    values, unit = values.float(), 1 << 16
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(repr(seed).encode()))
    bits = values.new_empty(values.shape, dtype=torch.int32).random_(unit, generator=generator)
    narrow.copy_(bits.add_(values.view(torch.int32)).bitwise_and_(-unit).view(torch.float32))
