"""A model that is sharded among the ranks of a site. Each meets its like at the other sites."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring._shards import region_of
from shoestring._views import is_sharded, local, naming


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """Gives those that `fully_shard` was called on."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [own for own in model.modules() if fsdp and isinstance(own, fsdp.FSDPModule)]


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass, FSDP may hold gathered copies in place of the parameters."""
    for module in fsdp_modules(model):
        module.reshard()


def regions_of(tensors: Mapping[str, torch.Tensor]) -> list[tuple[slice, ...]]:
    """Ranks that hold the same shards give the same."""
    regions = []
    for name, tensor in tensors.items():
        with naming(name):
            regions += [region_of(tensor)] if is_sharded(tensor) else []
    return regions


def largest_shard(tensor: Any) -> tuple[int, ...]:
    """Gives the shape of its largest shard, which is the same on all ranks of a site."""
    shape = list(tensor.shape)
    for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        if not placement.is_replicate():
            shape[placement.dim] = -(-shape[placement.dim] // tensor.device_mesh.size(dim))
    return tuple(shape)


def largest_nbytes(tensors: Iterable[torch.Tensor]) -> int:
    """Adds up the bytes of those shards."""
    return sum(math.prod(largest_shard(tensor)) * tensor.element_size() for tensor in tensors)


def cohorts_of(tensors: Iterable[Any]) -> list[int]:
    """Gives one number to the tensors that are cut among the same ranks.

    Under tensor parallelism, some are whole on several ranks of a site. Those copies stay equal
    only if they are packed apart from the tensors in which the ranks differ.
    """
    numbers: dict[object, int] = {}
    return [numbers.setdefault(_other_holders_of(tensor), len(numbers)) for tensor in tensors]


def sharded_like(parameter: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Takes values for this rank's shard. torch.distributed.checkpoint can cut the result anew."""
    if not is_sharded(parameter):
        return tensor
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    from_local = sys.modules["torch.distributed.tensor"].DTensor.from_local
    return from_local(tensor, parameter.device_mesh, parameter.placements, **layout).cpu()


class Site:
    """The ranks that compute one model together, under FSDP, tensor parallelism or DDP."""

    def __init__(self, model: torch.nn.Module, parameters: Iterable[Any]) -> None:
        parameters = list(parameters)
        meshes = dict.fromkeys(own.device_mesh for own in parameters if is_sharded(own))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        groups += [
            m.process_group for m in model.modules() if isinstance(m, DistributedDataParallel)
        ]
        self._groups = list(dict.fromkeys(groups))
        self._device = next((mesh.device_type for mesh in meshes), local(parameters[0]).device)

    def maximum(self, number: float) -> float:
        """All its ranks call this, and so go on in step."""
        if not self._groups:
            return number
        numbers = torch.tensor([number], dtype=torch.float64, device=self._device)
        for group in self._groups:
            dist.all_reduce(numbers, dist.ReduceOp.MAX, group)
        return float(numbers)


def _other_holders_of(tensor: Any) -> frozenset[int]:
    if not is_sharded(tensor):
        return frozenset()
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    groups = [mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate()]
    ranks = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    return frozenset(ranks - {dist.get_rank()})
