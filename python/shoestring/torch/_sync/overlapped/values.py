"""The core's state for each tensor, as torch's tensors in the shape of this rank's shard."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from shoestring._views import local
from shoestring.torch._sync.overlapped.meetings import Meetings

_LARGEST = 1e30  # that the core takes for a weight


class Values(NamedTuple):
    """As `shoestring::SyncValues`."""

    shared: torch.Tensor
    residual: torch.Tensor
    update: torch.Tensor


def read_values(meetings: Meetings) -> Iterator[tuple[int, str, Values]]:
    """Gives each tensor's index, name and values. The three are views of one new tensor."""
    weights = meetings.weights
    for index, (name, parameter) in enumerate(weights.trained.items()):
        rows = torch.empty(3, weights.sizes[index], dtype=torch.float32, device="cpu")
        if weights.sizes[index]:
            with weights.opened([(index, 0, weights.sizes[index])], "nothing") as (own,):
                meetings.core.read_values(index, own, rows.numpy())
        shard = local(parameter)
        yield index, name, Values(*(row[: shard.numel()].view(shard.shape) for row in rows))


def write_values(meetings: Meetings, index: int, values: Values) -> None:
    """Also gives the weights that update. No exchange may be running."""
    if not (size := meetings.weights.sizes[index]):
        return
    rows = torch.zeros(3, size, dtype=torch.float32, device="cpu")
    for row, tensor in zip(rows, values, strict=True):
        row[: tensor.numel()] = tensor.reshape(-1)
    with meetings.weights.opened([(index, 0, size)], "changes") as (own,):
        meetings.core.write_values(index, own, rows.numpy())


def share_updates(meetings: Meetings) -> None:
    """Adds a lone rank's updates to the shared weights, but for any that has diverged."""
    for index, _, own in read_values(meetings):
        if own.update.abs().lt(_LARGEST).all():
            own.shared.add_(own.update)
            write_values(meetings, index, own._replace(update=own.update.zero_()))
        else:
            meetings.has_diverged = True
