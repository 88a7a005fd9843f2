"""Shampoo with its state shared out among real gloo ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shoestring
from ranks import error, flat, run
from shoestring.torch import Shampoo

MANY_BLOCKS = [(70, 50), (33,), (), (8, 5, 3, 3), (70, 50)]
FEW_BLOCKS = [(9, 7), (5,)]


class Trainer:
    """Every rank has the same gradients, as under DDP."""

    def __init__(self, shapes=MANY_BLOCKS, **settings):
        self.weights = [nn.Parameter(torch.ones(shape)) for shape in shapes]
        settings = {"frequency": 2, "block_limit": 24, "weight_decay": 0.1, **settings}
        self.optimizer = Shampoo(self.weights, 0.01, **settings)

    def set_gradients(self, step):
        generator = torch.Generator().manual_seed(step)
        for weight in self.weights:
            weight.grad = weight.detach() + torch.randn(weight.shape, generator=generator)
        if step % 3 == 1:
            self.weights[0].grad = None

    def train(self, steps):
        for step in steps:
            self.set_gradients(step)
            self.optimizer.step()
        return flat(self.weights)


def train_each_way(_rank):
    return [
        Trainer(shapes, method=method, momentum=0.5).train(range(7))
        for shapes in (MANY_BLOCKS, FEW_BLOCKS)
        for method in ("shampoo", "soap_eigh", "soap_qr")
    ]


def test_1_2_and_5_ranks_give_identical_weights():
    (alone,) = run(1, train_each_way)
    for found in run(2, train_each_way) + run(5, train_each_way):
        torch.testing.assert_close(found, alone, rtol=0, atol=0)


def train_with_packets(_rank):
    plain, packed = Trainer(all_sides=True), Trainer(ratio=16, all_sides=True)
    weights = [trainer.train(range(30)) for trainer in (plain, packed)]
    assert 0 < 16 * packed.optimizer.bytes_sent <= plain.optimizer.bytes_sent
    return weights


def test_replicas_stay_identical_with_packets_and_follow_the_exact_run():
    (plain, packed), *others = run(3, train_with_packets)
    assert all(torch.equal(packed, other) for _, other in others)
    assert 0 < error(packed - 1, plain - 1) < 0.1


def hold_state(rank, settings):
    trainer = Trainer(**{"block_limit": 1024, **settings})
    trainer.train(range(3))
    optimizer = trainer.optimizer
    tensors = [
        t for own in optimizer.state.values() for block in own.values() for t in block.values()
    ]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    assert sum(storages.values()) == optimizer.placement.loads[rank].state
    return sum(storages.values())


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        ({"all_sides": True}, 70_000),
        ({"method": "soap_qr", "momentum": 0.9, "ratio": 8}, 60_000),
        ({}, 25_000),
    ],
)
def test_each_rank_holds_what_was_predicted_within_the_budget(settings, budget):
    assert budget / 2 < max(run(3, hold_state, {**settings, "budget": budget})) <= budget


def train_and_save(_rank):
    trainer = Trainer(method="soap_eigh")
    trainer.train(range(3))
    return [weight.detach() for weight in trainer.weights], trainer.optimizer.state_dict()


def load_and_train(_rank, saved):
    trainer = Trainer(method="soap_eigh")
    with pytest.raises(shoestring.Error, match="every rank's state"):
        trainer.optimizer.load_state_dict({**saved[0][1], "state": {}})
    trainer.optimizer.load_state_dict([state for _, state in saved])
    for weight, values in zip(trainer.weights, saved[0][0], strict=True):
        weight.detach().copy_(values)
    return trainer.train(range(3, 7)), Trainer(method="soap_eigh").train(range(7))


def test_a_state_loads_at_another_world_size():
    for resumed, unbroken in run(3, load_and_train, run(2, train_and_save)):
        assert torch.equal(resumed, unbroken)


def meet_bad_gradients(rank):
    clean, spoiled = Trainer(), Trainer()
    spoiled.train(range(2))
    for value in (torch.nan, torch.inf, 1e30):
        spoiled.set_gradients(2)
        spoiled.weights[3].grad[0, 0, 0, 0] = value
        with pytest.raises(shoestring.NonFinite, match="parameter 3"):
            spoiled.optimizer.step()
    spoiled.weights[3].grad = torch.ones_like(spoiled.weights[3]) if rank else None
    with pytest.raises(shoestring.Error, match="differ in which parameters"):
        spoiled.optimizer.step()
    return torch.equal(spoiled.train(range(2, 5)), clean.train(range(5)))


def test_a_bad_gradient_raises_on_every_rank_and_changes_nothing():
    assert run(3, meet_bad_gradients) == [True] * 3


def remove_state(rank):
    trainer = Trainer()
    if rank == 1:
        trainer.optimizer.state.clear()
    with pytest.raises(shoestring.Error, match="removed from"):
        trainer.train([0])
    return flat(trainer.weights).eq(1).all()


def test_state_that_one_rank_removes_raises_on_every_rank():
    assert run(2, remove_state) == [True] * 2


def fail_to_solve(rank):
    def failing(_):
        raise torch.linalg.LinAlgError

    if rank == 1:
        torch.linalg.eigh = failing
    return Trainer().train(range(5))


def test_ranks_agree_though_one_cannot_solve():
    first, second = run(2, fail_to_solve)
    assert first.isfinite().all()
    assert torch.equal(first, second)


def thaw_in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    weights = [nn.Parameter(torch.ones(9, 7), requires_grad=not i) for i in range(2)]
    optimizer = Shampoo(weights, block_limit=4, group=group)
    weights[1].grad = torch.ones(9, 7) if rank == 1 else None
    with pytest.raises(shoestring.Error, match="differ in which parameters"):
        optimizer.step()
    for weight in weights:
        weight.grad = torch.ones(9, 7)
    optimizer.step()
    return flat(weights)


def test_the_ranks_of_a_subgroup_place_a_thawed_parameter_together():
    _, first, second = run(3, thaw_in_a_subgroup)
    assert (first < 1).all()
    assert torch.equal(first, second)


def differ(rank):
    clean, spoiled = Trainer(), Trainer()
    spoiled.train(range(2))
    last = spoiled.weights[4]

    def refused(cause, tensor, change):
        before = tensor.clone()
        if rank == 2:
            change(tensor)
        with pytest.raises(shoestring.Error, match=f"ranks 0 and 2 differ in the {cause}.*group="):
            spoiled.optimizer.step()
        tensor.copy_(before)

    spoiled.set_gradients(2)
    refused("gradient of parameter 4", last.grad, torch.Tensor.neg_)
    refused("gradient of parameter 4", last.grad, lambda own: own.copy_(own.roll(1, 0)))
    refused("gradient of parameter 4", last.grad, lambda own: own[3, 3].add_(1))
    refused("gradient of parameter 2", spoiled.weights[2].grad, lambda own: own.mul_(1.01))
    refused("values of parameter 4", last.detach(), lambda own: own[-1].add_(0.1))
    refused("values of parameter 4", last.detach(), lambda own: own[0, 0].fill_(torch.nan))
    return torch.equal(spoiled.train(range(2, 5)), clean.train(range(5)))


def test_ranks_that_are_not_replicas_raise_on_every_rank_and_change_nothing():
    assert run(3, differ) == [True] * 3


def round_differently(rank):
    weights = [nn.Parameter(torch.ones(70, 50, dtype=d)) for d in (torch.float32, torch.bfloat16)]
    weights.append(nn.Parameter(torch.ones(0)))
    optimizer = Shampoo(weights, 0.1, block_limit=24)
    for weight in weights:
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        weight.grad = (values * (1 + 1e-6 * rank)).to(weight.dtype)
    optimizer.step()
    return flat(weights)


def test_gradients_may_differ_by_rounding():
    first, second = run(2, round_differently)
    assert torch.equal(first, second)
    assert (first != 1).all()


def step_alone(rank):
    weight = nn.Parameter(torch.zeros(9, 7))
    optimizer = Shampoo([weight], 0.1, block_limit=4, group=dist.new_subgroups(1)[0])
    weight.grad = torch.full((9, 7), 2.0 * rank - 1)
    optimizer.step()
    return weight.detach()


def test_each_rank_steps_on_its_own_gradients_in_a_group_of_one():
    first, second = run(2, step_alone)
    assert (first > 0).all()
    assert torch.equal(first, -second)


def spoil_an_update(rank):
    trainer = Trainer(ratio=8)
    before = trainer.train(range(2))
    blocks = [block for own in trainer.optimizer.state.values() for block in own.values()]
    if rank == 1:
        blocks[0]["mean"].view(-1)[0] = torch.nan
    with pytest.raises(shoestring.NonFinite, match="an update on rank 1"):
        trainer.train([2])
    is_sound = all(block["residual"].isfinite().all() for block in blocks)
    return is_sound and torch.equal(flat(trainer.weights), before)


def test_an_update_that_is_not_finite_raises_on_every_rank_in_place_of_a_packet():
    assert run(2, spoil_an_update) == [True] * 2


def shard(_rank):
    model = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(shoestring.Unsupported, match="DTensor") as refusal:
        Shampoo(model.parameters())
    return str(refusal.value)


def test_sharded_parameters_are_refused():
    assert all("parameter 0" in message for message in run(2, shard))
