"""Sync between sites that shard their model, beside Sync between whole ranks."""

import resource
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import real_ranks
import shoestring.torch
from processes import on_ranks
from tables import print_table

_SITES, _RATIO = 2, 1000
_WIDTH, _DEPTH = 2048, 24


def report() -> None:
    """Prints two tables."""
    report_loss()
    report_memory()


def report_loss() -> None:
    """A site has the same batches however many shards it has."""
    results = {shards: on_ranks(_SITES * shards, _train, shards) for shards in (1, 2)}
    rows = (
        [str(shards), f"{sent:,.0f}", f"{loss:.3f}", f"{loss / results[1][0] - 1:+.1%}"]
        for shards, (loss, sent) in results.items()
    )
    print_table(["Shards at a site", "Bytes that a site sends a step", "Loss", "Change"], rows)


def report_memory() -> None:
    """Is for 100 million float32 values."""

    def row(shards: int) -> list[str]:
        plain, ours = (on_ranks(_SITES * shards, _peak, shards, on) for on in (False, True))
        shard = 4 * _DEPTH * _WIDTH * (_WIDTH + 1) / shards
        added = ours - plain
        return [str(shards), f"{shard / 1e6:.0f}", f"{added / 1e6:.0f}", f"{added / shard:.2f}"]

    print_table(["Shards", "MB in one", "Peak MB added", "In shards"], map(row, (1, 2, 4)))


def _mesh(shards: int) -> Any:
    return init_device_mesh("cpu", (_SITES, shards), mesh_dim_names=("site", "shard"))


def _train(shards: int) -> tuple[float, float]:
    model, mesh = real_ranks.new_model(0), _mesh(shards)
    if shards > 1:
        fully_shard(model, mesh=mesh["shard"])
    optimizer, (site, shard) = real_ranks.adamw(model), mesh.get_coordinate()
    sync = shoestring.torch.Sync(model, optimizer, ratio=_RATIO, group=mesh["site"].get_group())
    for step in range(real_ranks.STEPS):
        real_ranks.take_step(model, optimizer, site, step, part=slice(shard, None, shards))
    sync.finish()
    return real_ranks.held_out_loss(model), shards * sync.stats().bytes_sent / real_ranks.STEPS


def _peak(shards: int, has_sync: bool) -> int:
    """The model is never whole on a rank. Noise stands in for its training."""
    mesh = _mesh(shards)
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, device="meta") for _ in range(_DEPTH)))
    fully_shard(model, mesh=mesh["shard"]).to_empty(device="cpu")
    own = [parameter.detach().to_local().zero_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters())
    if has_sync:
        sync = shoestring.torch.Sync(model, optimizer, group=mesh["site"].get_group())
    torch.manual_seed(dist.get_rank())
    for step in range(10):
        for shard in own:
            shard.view(-1)[step::97].normal_()
        optimizer.step()
    if has_sync:
        sync.finish()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
