"""Ranks that are slower than the others, have other batches, or go wrong."""

import pytest
import torch
from torch import nn

import shoestring
from ranks import flat, loss_of, make_model, run
from shoestring.torch import DiLoCo, Sync


def drift(rank, kind, count):
    """Only the last rank moves, by 1 in each step. It has half the pace and six times the batch."""
    model, is_last = nn.Linear(100, 100), rank == count - 1
    nn.utils.vector_to_parameters(torch.zeros(10100), model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    pace, samples = (0.5, 6) if is_last else (1, 1)
    if kind == "Sync":
        owner = Sync(model, optimizer, ratio=0.5, pace=pace, samples=samples)
    else:
        plain = {"ratio": 0.5, "outer_lr": 1, "outer_momentum": 0}
        owner = DiLoCo(model, int(4 * pace), samples=samples, **plain)
    for step in range(int(24 * pace)):
        for parameter in model.parameters():
            parameter.data += is_last and step < 8
        optimizer.step()
        kind == "Sync" or owner.step()
    owner.finish() if kind == "Sync" else owner.sync()
    return flat(model.parameters())


@pytest.mark.parametrize(("kind", "count"), [("Sync", 2), ("Sync", 5), ("DiLoCo", 3)])
def test_a_rank_counts_by_its_samples(kind, count):
    moves = run(count, drift, kind, count)
    assert all(torch.equal(move, moves[0]) for move in moves)
    assert (moves[0] - 8 * 3 / (count + 2)).abs().max() < 0.05


def train_at_half_pace(rank):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    sync = Sync(model, optimizer, ratio=300, pace=1 / (1 + rank))
    for step in range(60 // (1 + rank)):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    sent = sync.stats().bytes_sent
    sync.finish()
    return sent, shoestring.fingerprint(model.state_dict())


def test_a_slower_rank_meets_as_often_in_fewer_steps():
    fast, slow = run(2, train_at_half_pace)
    assert fast == slow


def go_wrong(rank, kind, fault):
    model = make_model()[:4]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    owner = Sync(model, optimizer, ratio=100) if kind == "Sync" else DiLoCo(model, 5, ratio=20)
    raised = 0
    for step in range(50):
        optimizer.zero_grad()
        (
            loss_of(model, rank, step) * (torch.nan if (fault, rank, step) == ("NaN", 1, 20) else 1)
        ).backward()
        optimizer.param_groups[0]["lr"] = 1 if (fault, rank, step) == ("leap", 1, 20) else 1e-3
        try:
            optimizer.step()
        except shoestring.NonFinite:
            optimizer.state.clear()
            raised += 1
        kind == "Sync" or owner.step()
    owner.finish() if kind == "Sync" else owner.sync()
    return loss_of(model, 9, 9).item(), raised, owner.stats().left_out


@pytest.mark.parametrize(("kind", "count"), [("Sync", 2), ("Sync", 5), ("DiLoCo", 2)])
def test_one_rank_that_goes_wrong_does_not_harm_the_others(kind, count):
    ((sound, *counts),) = set(run(count, go_wrong, kind, None))
    assert counts == [0, 0]
    for fault in ("leap", "NaN") if kind == "Sync" else ("leap",):
        losses, raised, left_out = zip(*run(count, go_wrong, kind, fault), strict=True)
        assert len(set(losses)) == 1
        assert losses[0] < 1.2 * sound
        assert raised == tuple(int((fault, rank) == ("NaN", 1)) for rank in range(count))
        assert left_out[1] == sum(left_out) > 0


def spoil_statistics(rank):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    sync = Sync(model, torch.optim.SGD(model.parameters()))
    model[1].running_mean.fill_(torch.nan if rank == 1 else 1 + rank)
    sync.finish()
    return model[1].running_mean.tolist()


def test_a_nan_in_one_ranks_buffers_is_left_out_of_their_mean():
    assert run(3, spoil_statistics) == [[2] * 8] * 3
