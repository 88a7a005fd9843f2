"""Sync on the quorums of the real torchft."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoestring
from ranks import flat, run
from replicas import Fault, lighthouse, manager_for, new_store, trial
from shoestring.torch import Sync
from sites import fingerprint_of, loss_of, sharded_model, train, whole_model

PATIENT = {"timeout": timedelta(seconds=30)}


@pytest.mark.parametrize("fault", [*map(Fault.draw, range(100, 103))], ids=lambda fault: fault.kind)
def test_the_survivors_of_a_fault_end_with_one_model(fault):
    results = [result for result in trial(fault) if result]
    assert len(results) == (2 if fault.kind == "kill" else 3)
    assert len({fingerprint for fingerprint, _ in results}) == 1
    assert all(share < 0.5 for _, share in results)


class Counting:
    """Each step may add 1 to every weight, so the model shows what has arrived."""

    def __init__(self, address, rank, ratio=0.5, **settings):
        self.model, self.store = nn.Linear(100, 100), new_store()
        nn.utils.vector_to_parameters(torch.zeros(10100), self.model.parameters())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0)
        self.manager = manager_for(address, rank, self.store, **PATIENT | settings)
        self.sync = Sync(self.model, self.optimizer, ratio=ratio, manager=self.manager)

    def step(self, count, amount=0):
        for _ in range(count):
            for parameter in self.model.parameters():
                parameter.data += amount
            self.optimizer.step()
        return self

    def end(self):
        self.sync.finish()
        weights = flat(self.model.parameters())
        return round(float(weights.min()), 2), round(float(weights.max()), 2)


def fail_once(rank, address, victims, is_after_sending):
    counting = Counting(address, rank, init_sync=False)
    dist.barrier()
    counting.step(4)
    group, calls = counting.manager._pg, iter(range(1 << 30))
    send, commit = group.alltoall_base, counting.manager.should_commit

    def failing_send(*arguments):
        if next(calls) == 4:
            raise RuntimeError("the link is down")
        return send(*arguments)

    def failing_commit():
        if next(calls) == 2:
            counting.manager.report_error(RuntimeError("another shard has failed"))
        return commit()

    if rank in victims and is_after_sending:
        counting.manager.should_commit = failing_commit
    elif rank in victims:
        group.alltoall_base = failing_send
    return counting.step(8, 1).step(12).end()


@pytest.mark.parametrize(("victims", "is_after_sending"), [([1], False), ([0, 1], True)])
def test_a_meeting_that_fails_stays_owed(victims, is_after_sending):
    with lighthouse(2) as address:
        assert run(2, fail_once, address, victims, is_after_sending) == [(8, 8)] * 2


def test_a_meeting_that_only_the_others_have_applied_is_not_sent_again():
    with lighthouse(2) as address:
        first, second = run(2, fail_once, address, [1], True)
    assert first == second
    assert 7 <= first[0] == first[1] <= 8  # Healing takes back one replica's latest steps.


def join_late(rank, address):
    if rank == 1:
        dist.barrier()
    counting = Counting(address, rank)
    if rank == 0:
        counting.step(10, 1).step(4)
        dist.barrier()
    while counting.manager.num_participants() < 2:
        counting.step(1)
    return counting.sync.stats().steps, counting.step(5).end()


def test_a_replica_that_joins_gets_the_steps_that_another_has_taken_alone():
    with lighthouse() as address:
        first, second = run(2, join_late, address)
    assert first == second
    assert first[1] == (10, 10)


def wait_for_a_peer(rank, address):
    dist.barrier()
    time.sleep(2 * rank)
    counting = Counting(address, rank, min_replica_size=2, init_sync=False)
    peers = counting.step(1).manager.num_participants()
    return peers, counting.step(8, 1).step(12).end()


def test_a_replica_waits_for_min_replica_size():
    with lighthouse() as address:
        assert run(2, wait_for_a_peer, address) == [(2, (8, 8))] * 2


def live_alone(rank, address):
    counting = Counting(address, rank).step(21, 1)
    saved = counting.sync.state_dict()
    with pytest.raises(shoestring.NonFinite):
        counting.step(1, torch.nan).step(4)
    after_nan = counting.end()
    counting.sync.close()
    counting.sync = Sync(counting.model, counting.optimizer, manager=counting.manager)
    counting.step(3, 5).sync.load_state_dict(saved)
    return after_nan, counting.end()


def test_a_lone_replica_keeps_its_steps_through_a_nan_and_a_checkpoint():
    with lighthouse() as address:
        (((least, most), resumed),) = run(1, live_alone, address)
    assert 17 <= least == most <= 21
    assert resumed == (21, 21)


def give_two_ratios(rank, address):
    counting = Counting(address, rank, ratio=1 + rank)
    return counting.step(3).sync.ratio


def test_the_highest_ratio_is_used():
    with lighthouse(2) as address:
        assert run(2, give_two_ratios, address) == [2, 2]


def freeze_apart(rank, address, heals_model):
    model, store = whole_model(seed=rank), new_store()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    heals = {"load_state_dict": model.load_state_dict, "state_dict": model.state_dict}
    manager = manager_for(address, rank, store, **PATIENT | (heals if heals_model else {}))
    sync = Sync(model, optimizer, manager=manager)
    try:
        if heals_model:
            sync.finish()
        optimizer.step()
    except shoestring.Error as error:
        return str(error)
    return fingerprint_of(model[0])


def test_frozen_parameters_that_differ_are_healed_or_refused():
    first = fingerprint_of(whole_model()[0])
    with lighthouse(2) as address:
        assert run(2, freeze_apart, address, True) == [first] * 2
    with lighthouse(2) as address:
        kept, said = run(2, freeze_apart, address, False)
    assert kept == first
    assert "'0.weight' differs" in said


def load_on_one(rank, address):
    counting = Counting(address, rank)
    dist.barrier()
    early = counting.step(4).sync.state_dict()
    counting.step(4, 1).step(4)
    if rank == 1:
        counting.sync.load_state_dict(early)
    return counting.step(8).end()


def test_a_replica_with_another_history_is_healed():
    with lighthouse(2) as address:
        first, second = run(2, load_on_one, address)
    assert first == second
    assert first in ((0, 0), (4, 4))


def lose_a_site(rank, address):
    (site, shard), ports = divmod(rank, 2), [None] * dist.get_world_size()
    model, _ = sharded_model("fsdp", seed=site)
    store, optimizer = new_store(), torch.optim.AdamW(model.parameters(), 1e-3)
    dist.all_gather_object(ports, store.port)
    sites_store = dist.TCPStore("127.0.0.1", ports[2 * site])
    manager = manager_for(address, site, sites_store, rank=shard, world_size=2, **PATIENT)
    dist.barrier()
    sync = Sync(model, optimizer, ratio=30, manager=manager)
    train(model, optimizer, rank, range(11))
    if site == 2:
        os._exit(1)
    train(model, optimizer, rank, range(11, 30))
    sync.finish()
    return loss_of(model, 9, 9).item(), fingerprint_of(model)


def test_sharded_replicas_go_on_without_one_of_them():
    with lighthouse(2) as address:
        *survivors, _, _ = run(6, lose_a_site, address)
    ((loss, _),) = set(survivors)
    assert loss < 0.3 * loss_of(whole_model(), 9, 9)


def start_apart(rank, address):
    model, store = whole_model(seed=rank), new_store()
    optimizer = torch.optim.SGD(model.parameters())
    manager = manager_for(address, rank, store, init_sync=False, **PATIENT)
    manager._use_async_quorum = True
    with pytest.raises(shoestring.Unsupported, match="use_async_quorum=False"):
        Sync(model, optimizer, manager=manager)
    manager._use_async_quorum = False
    _sync = Sync(model, optimizer, manager=manager)
    try:
        optimizer.step()
    except shoestring.Error as error:
        return str(error)


def test_replicas_that_start_from_different_models_are_told():
    with lighthouse(2) as address:
        assert any("init_sync" in (said or "") for said in run(2, start_apart, address))
