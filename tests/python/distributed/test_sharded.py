"""Models under FSDP2 and tensor parallelism."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shoestring
from ranks import error, flat, run, through_a_file
from shoestring.torch import DiLoCo, Sync, compress_gradients
from sites import fingerprint_of, gathered, loss_of, sharded_model, train, whole_model


def start(kind, way, shards, seed):
    model, group = sharded_model(way, shards, seed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=False)
    if kind == "Sync":
        owner = Sync(model, optimizer, ratio=30, group=group)
        return model, optimizer, owner, lambda: None, owner.finish
    owner = DiLoCo(model, 4, ratio=10, group=group)
    return model, optimizer, owner, owner.step, owner.sync


def train_sites(rank, kind, way, shards):
    site = rank // shards
    batch = {"tensor": site, "both": rank // 2}.get(way, rank)
    model, optimizer, owner, after_step, finish = start(kind, way, shards, site)
    assert fingerprint_of(model) == shoestring.fingerprint(whole_model().state_dict())
    train(model, optimizer, batch, range(15), after_step)
    saved = through_a_file([part.state_dict() for part in (model, optimizer, owner)])
    train(model, optimizer, batch, range(15, 30), after_step)
    with torch.no_grad():
        loss_of(model, 9, 9)  # which leaves gathered copies in the model
        finish()
        result = loss_of(model, 9, 9).item(), fingerprint_of(model)

    *parts, after_step, finish = start(kind, way, shards, 7)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(*parts[:2], batch, range(15, 30), after_step)
    finish()
    assert fingerprint_of(parts[0]) == result[1]
    return result


@pytest.mark.parametrize(
    ("kind", "way", "shards"),
    [
        *((kind, way, 2) for kind in ("Sync", "DiLoCo") for way in ("fsdp", "mixed", "tensor")),
        ("Sync", "both", 4),
        ("Sync", "hybrid", 2),
    ],
)
def test_all_ranks_of_all_sites_end_with_one_model_that_has_learnt(kind, way, shards):
    ((loss, _),) = set(run(2 * shards, train_sites, kind, way, shards))
    assert loss < 0.2 * loss_of(whole_model(), 9, 9)


def train_an_empty_shard(rank):
    model, group = sharded_model("fsdp")
    model[:4].requires_grad_(False)
    optimizer = torch.optim.SGD(model[4].parameters(), 0.01)
    sync, diloco = Sync(model, optimizer, ratio=0.1, group=group), DiLoCo(model, 2, group=group)
    train(model, optimizer, rank, range(6), diloco.step)
    sync.finish()
    return fingerprint_of(model)


def test_a_rank_may_hold_no_trained_value():
    (fingerprint,) = set(run(4, train_an_empty_shard))
    assert fingerprint != shoestring.fingerprint(whole_model().state_dict())


def fit_a_link(rank):
    model, group = sharded_model("tensor")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sync = Sync(model, optimizer, link="100kbit", group=group)
    train(model, optimizer, rank // 2, range(10))
    sync.finish()
    return sync.ratio, fingerprint_of(model)


def test_a_link_gives_all_shards_one_ratio():
    assert len(set(run(4, fit_a_link))) == 1


def descend(rank, way, ratio):
    model, group = sharded_model(way)
    if way == "whole":
        forward = DistributedDataParallel(model)
    else:
        forward = model
        compress_gradients(model, ratio=ratio, group=None if way == "hybrid" else group)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for step in range(20):
        optimizer.zero_grad()
        for half in range(2):
            if way != "whole" and step % 2:
                model.set_requires_gradient_sync(half == 1)
            loss_of(forward, rank, 2 * step + half).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
        optimizer.step()
    return flat(gathered(model.state_dict()).values()) - flat(whole_model().parameters())


@pytest.mark.parametrize("way", ["fsdp", "hybrid"])
def test_compressed_gradients_between_replicas_come_close_to_ddp(way):
    wanted = run(4, descend, "whole", None)[0]
    for ratio, least, most in ((0.5, 0, 1e-4), (20, 1e-3, 0.1)):
        moves = run(4, descend, way, ratio)
        assert all(torch.equal(move, moves[0]) for move in moves)
        assert least <= error(moves[0], wanted) < most


def name_the_replicas_of_hsdp(_rank, kind):
    model, group = sharded_model("hybrid")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    arguments = {Sync: [optimizer], DiLoCo: [5], compress_gradients: []}
    kind(model, *arguments[kind], group=group)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        train(model, optimizer, 0, range(1))
    return {call.kwargs["group"].size() for call in all_reduce.call_args_list}


@pytest.mark.parametrize("kind", [Sync, DiLoCo, compress_gradients])
def test_hsdp_never_sends_whole_gradients_beside_the_packets(kind):
    assert run(4, name_the_replicas_of_hsdp, kind) == [{1}] * 4


def recompute(rank, is_reentrant):
    model, group = sharded_model("fsdp", shards=1)
    compression = compress_gradients(model, ratio=20, group=group)
    if is_reentrant:
        model.forward = lambda inputs: model[4](
            model[3](checkpoint(model[2], model[1](model[0](inputs)), use_reentrant=True))
        )
    train(model, torch.optim.SGD(model.parameters(), 0.01, foreach=False), rank, range(3))
    return compression.stats().bytes_sent, fingerprint_of(model)


def test_reentrant_checkpointing_changes_nothing():
    assert run(2, recompute, True) == run(2, recompute, False)


def publish(rank, way, shards):
    model, _ = sharded_model(way, shards)
    publisher = shoestring.Publisher(shoestring.own_shards(model.state_dict()))
    (full_copy,) = publisher.catch_up(None)
    train(model, torch.optim.SGD(model.parameters(), 0.01, foreach=False), 0, range(2))
    own = shoestring.own_shards(model.state_dict())
    values = sum(tensor.numel() for tensor in own.values())
    return full_copy, publisher.publish(own), publisher.fingerprint, values, fingerprint_of(model)


@pytest.mark.parametrize(("way", "shards"), [("hybrid", 2), ("tensor", 2), ("both", 4)])
def test_a_worker_gets_the_whole_model_from_the_shards(way, shards):
    worker = whole_model(seed=5).state_dict()
    results = run(shards * (2 if way == "hybrid" else 1), publish, way, shards)
    for full_copy, patch, fingerprint, *_ in results:
        views = shoestring.shards_in(worker, full_copy)
        shoestring.apply(full_copy, views)
        shoestring.apply(patch, views)
        assert shoestring.fingerprint(views) == fingerprint
    assert shoestring.fingerprint(worker) == results[0][4]
    assert sum(result[3] for result in results) == len(flat(worker.values()))

    full_copy, patch, *_ = results[0]
    for cause, tensors, packet in [
        ("no tensor for", {}, full_copy),
        ("not of a tensor of shape", worker | {"0.weight": torch.zeros(400, 200)}, full_copy),
        ("give a full copy", worker, patch),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            shoestring.shards_in(tensors, packet)


def misuse(rank):
    model, _ = sharded_model("fsdp")
    state, optimizer = model.state_dict(), torch.optim.SGD(model.parameters())
    named = "tensor '0.weight' is a DTensor; shoestring.own_shards"
    for cause, call in [
        *((named, lambda f=f: f(state)) for f in (shoestring.pack, shoestring.fingerprint)),
        *((named, lambda f=f: f(state)) for f in (shoestring.Publisher, shoestring.Base)),
        (named, lambda: shoestring.Sender(ratio=10).pack(state)),
        (named, lambda: shoestring.apply(shoestring.pack({}), model)),
        ("hold the same shard", lambda: Sync(model, optimizer)),
        ("hold the same shard", lambda: DiLoCo(model, 5)),
        ("hold the same shard", lambda: compress_gradients(model)),
        ("hold the same shard", lambda: compress_gradients(model, group=dist.group.WORLD)),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    return "refused"


def test_what_cannot_take_a_shard_says_what_to_do():
    assert run(2, misuse) == ["refused"] * 2
