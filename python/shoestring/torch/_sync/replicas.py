"""Finding the ranks that hold the same shard, and taking HSDP's all-reduce between them away."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error
from shoestring._views import is_sharded
from shoestring.torch._sync.sites import fsdp_modules


class Replicas:
    """The ranks that this one meets, given the user's `group`.

    Attributes:
        group: The given one, or under HSDP the ranks that it averages over.
        is_hsdp: Whether it is the latter.
    """

    def __init__(self, model: torch.nn.Module, given: dist.ProcessGroup | None) -> None:
        states = dict.fromkeys(own._get_fsdp_state() for own in fsdp_modules(model))
        self._meshes = [group.mesh_info for own in states for group in own._fsdp_param_groups]
        natives = {_replicas_in(info) for info in self._meshes}
        native = natives.pop() if len(natives) == 1 else None
        ranks_in = dist.get_process_group_ranks
        self.is_hsdp = native is not None and (given is None or ranks_in(given) == ranks_in(native))
        self.group = native if self.is_hsdp else given
        if not self.is_hsdp:
            _check_other_sites(dict(model.named_parameters()), given)

    def stop_all_reduce(self) -> None:
        """HSDP has no switch for that, so it gets a group of one rank."""
        if self.is_hsdp:
            alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
            for info in self._meshes:
                info.replicate_process_group = alone


def _replicas_in(info: Any) -> dist.ProcessGroup | None:
    dim = info.replicate_mesh_dim
    return None if dim is None else info.mesh.get_group(dim)


def _check_other_sites(parameters: Mapping[str, Any], group: dist.ProcessGroup | None) -> None:
    meshes = {own.device_mesh: name for name, own in parameters.items() if is_sharded(own)}
    for mesh, name in meshes.items():
        peers = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
        if both := peers.intersection(mesh.mesh.flatten().tolist()):
            raise Error(
                f"rank {min(both)} is in the mesh of {name!r}, and so in this rank's own site; "
                "give as `group` the ranks that hold the same shard at all sites"
            )
