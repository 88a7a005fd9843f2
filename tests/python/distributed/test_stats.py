"""`stats()` means the same on Sync, the DDP hook and DiLoCo."""

import pytest
import torch
from torch import nn

import shoestring.torch
from ranks import loss_of, make_model, run

STEPS = 40


def train(rank, kind, ratio):
    model = forward = make_model()[:4]
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    if kind == "Sync":
        owner = shoestring.torch.Sync(model, optimizer, ratio=ratio)
    elif kind == "DiLoCo":
        owner = shoestring.torch.DiLoCo(model, 2, ratio=ratio / 2)
    else:
        forward = nn.parallel.DistributedDataParallel(model)
        owner = shoestring.torch.compress_gradients(forward, ratio=ratio, effort="fast")
    assert owner.stats() == shoestring.torch.Stats()
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(forward, rank, step).backward()
        optimizer.step()
        if kind == "DiLoCo":
            owner.step()
    return vars(owner.stats())


@pytest.mark.parametrize("kind", ["Sync", "DiLoCo", "hook"])
def test_a_higher_ratio_shows_in_every_figure(kind):
    low, high = (shoestring.torch.Stats(**run(2, train, kind, ratio)[0]) for ratio in (5, 1500))
    assert low.steps == high.steps == STEPS
    assert 0.8 < high.bytes_sent / (STEPS * 1_283_200 / 1500) < 1.1  # DiLoCo's buffers are extra
    assert 0 < low.error < 0.1 < 0.8 < high.error < 1
    assert low.residual < 0.1 < 1 < high.residual
    assert low.lag < 0.1 < 10 < high.lag
    assert low.starved == ()
    assert low.packing_seconds > 0
    assert low.waiting_seconds > 0


@pytest.mark.parametrize("kind", ["Sync", "hook"])
def test_what_an_owner_receives_does_not_count_as_lag(kind):
    for stats in run(6, train, kind, 300):
        assert stats["error"] < 1
        assert 1 < stats["lag"] < 200


def starve(rank):
    model = nn.ModuleDict(
        {"loud": nn.Linear(300, 300, bias=False), "quiet": nn.Linear(300, 300, bias=False)}
    )
    diloco = shoestring.torch.DiLoCo(model, 1, ratio=1000)
    torch.manual_seed(rank)
    for _ in range(STEPS):
        model.loud.weight.data += 1000.0 * (torch.rand(300, 300) < 0.01)  # which take all bytes
        model.quiet.weight.data += torch.randn(300, 300)
        diloco.step()
    return diloco.stats().starved


def test_a_tensor_that_gets_no_bytes_is_named():
    assert run(2, starve) == [("quiet.weight",)] * 2
