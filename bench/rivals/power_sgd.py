"""torch's PowerSGD hook, in a gloo group of one. Its factors are float32.

It starts warm from two calls on the very same update, which is more than training would give it.
"""

import os
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from rivals.coded import Coded, Encode
from shoestring._demo.network import Weights


def encode(update: Weights, state: PowerSGDState) -> Coded:
    """The hook decodes as well, so that is part of this."""
    flat = torch.cat([torch.from_numpy(array).flatten() for array in update.values()])
    parts = flat.split([array.size for array in update.values()])
    views = {name: part.view(update[name].shape) for name, part in zip(update, parts, strict=True)}
    bucket = SimpleNamespace(
        buffer=lambda: flat,
        gradients=lambda: list(views.values()),
        index=lambda: 0,
        is_last=lambda: True,
    )
    state.total_numel_after_compression = 0
    powerSGD_hook(state, bucket).wait()
    decoded = {name: view.numpy() for name, view in views.items()}
    return Coded(4 * state.total_numel_after_compression, lambda: decoded, decodes_apart=False)


def sweep(update: Weights) -> Iterator[Encode]:
    """Doubles the rank."""
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for octaves in range(9):
        state = PowerSGDState(
            None,
            matrix_approximation_rank=2**octaves,
            min_compression_rate=1,
            use_error_feedback=False,
            orthogonalization_epsilon=1e-20,
        )
        state.iter = state.start_powerSGD_iter
        for _ in range(2):
            encode(update, state)
        yield partial(encode, update, state)
