"""Four ranks as two sites, each of which shards a model in some way."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shoestring


def whole_model(seed=0):
    """Its first axes are odd, and one is shorter than the number of shards."""
    torch.manual_seed(seed)
    layers = nn.Linear(200, 302), nn.Tanh(), nn.Linear(302, 201), nn.LayerNorm(201)
    return nn.Sequential(*layers, nn.Linear(201, 1))


def sharded_model(way, shards=2, seed=0):
    """Gives it, and the ranks that hold the same shard."""
    model, sites = whole_model(seed), dist.get_world_size() // shards
    if way == "both":
        mesh = init_device_mesh("cpu", (sites, shards // 2, 2), mesh_dim_names=("site", "in", "tp"))
    else:
        mesh = init_device_mesh("cpu", (sites, shards), mesh_dim_names=("site", "in"))
    if way in ("tensor", "both"):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh["tp" if way == "both" else "in"], plan)
    if way not in ("tensor", "whole"):
        settings = {"mesh": mesh if way == "hybrid" else mesh["in"]}
        if way == "mixed":
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            settings |= {"mp_policy": policy, "reshard_after_forward": False}
        for module in (model[0], model[2], model):
            fully_shard(module, **settings)
    return model, mesh["site"].get_group()


def loss_of(model, batch, step):
    inputs = torch.randn(32, 200, generator=torch.Generator().manual_seed(1000 * batch + step))
    return (model(inputs).float() - inputs[:, :5].sum(1, keepdim=True)).square().mean()


def train(model, optimizer, batch, steps, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch, step).backward()
        optimizer.step()
        after_step()


def gathered(tensors):
    return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in tensors.items()}


def fingerprint_of(model):
    return shoestring.fingerprint(gathered(model.state_dict()))
