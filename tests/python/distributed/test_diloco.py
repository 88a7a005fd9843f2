"""DiLoCo, on real gloo ranks."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

import shoestring
from ranks import error, flat, loss_of, make_model, needs_gpu, run, through_a_file
from shoestring.torch import DiLoCo

LOCAL_STEPS = 3


def normed_model(seed=0):
    return make_model(seed)[:2].append(nn.BatchNorm1d(400)).append(nn.Linear(400, 400))


class Trainer:
    def __init__(self, rank, model, **settings):
        self.rank, self.model = rank, model
        self.diloco = DiLoCo(model, LOCAL_STEPS, **settings)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)

    def train(self, steps):
        """Gives the model's fingerprint after each outer step."""
        fingerprints = []
        for step in steps:
            take_local_step(self.model, self.optimizer, self.rank, step)
            if self.diloco.step():
                fingerprints.append(shoestring.fingerprint(self.model.state_dict()))
        return fingerprints


def take_local_step(model, optimizer, rank, step):
    optimizer.zero_grad()
    loss_of(model, rank, step).backward()
    optimizer.step()


def train_and_resume(rank, settings, dtype=torch.float32, device="cpu"):
    unbroken, first, second = (
        Trainer(rank, normed_model(seed).to(device, dtype), **settings)
        for seed in (rank, 2 * rank, 9)
    )
    fingerprints, resumed = unbroken.train(range(9)), first.train(range(4))
    for part in ("model", "optimizer", "diloco"):
        getattr(second, part).load_state_dict(through_a_file(getattr(first, part).state_dict()))
    assert resumed + second.train(range(4, 9)) == fingerprints
    return fingerprints


@pytest.mark.parametrize(
    ("count", "sharded", "dtype"),
    [(2, False, torch.float32), (4, True, torch.float32), (2, False, torch.bfloat16)],
)
def test_replicas_agree_and_a_resumed_run_equals_an_unbroken_one(count, sharded, dtype):
    first, *others = run(count, train_and_resume, {"sharded": sharded}, dtype)
    assert len(set(first)) == 3
    assert others == [first] * (count - 1)


@needs_gpu
@pytest.mark.parametrize(("count", "backend"), [(2, "gloo"), (1, "nccl")])
def test_cuda_models_train(count, backend):
    results = run(count, train_and_resume, {}, torch.float32, "cuda", backend=backend)
    assert len(set(results[0])) == 3
    assert results == results[:1] * count


def the_papers_diloco(ranks, rounds):
    shared = normed_model()
    models = [copy.deepcopy(shared) for _ in range(ranks)]
    inner = [torch.optim.SGD(model.parameters(), 0.02, 0.5) for model in models]
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
    for turn in range(rounds):
        for rank, model in enumerate(models):
            model.load_state_dict(shared.state_dict())
            for step in range(turn * LOCAL_STEPS, (turn + 1) * LOCAL_STEPS):
                take_local_step(model, inner[rank], rank, step)
        for name, own in shared.state_dict(keep_vars=True).items():
            mean = sum(model.state_dict()[name] for model in models) / ranks
            if own.requires_grad:
                own.grad = own.detach() - mean
            else:
                own.copy_(mean)
        outer.step()
    return shared


def train(rank, settings):
    trainer = Trainer(rank, normed_model(), **settings)
    trainer.train(range(4 * LOCAL_STEPS))
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"ratio": 0.5}, 1e-4), ({"ratio": 30, "outer_lr": 0.7}, 0.15)]
)
def test_it_follows_the_papers_method_if_asked_or_uncompressed(settings, tolerance):
    found, wanted = run(2, train, settings)[0], the_papers_diloco(2, 4).state_dict()
    start = flat(normed_model().state_dict().values())
    assert found.pop("2.num_batches_tracked") == 12
    found["2.num_batches_tracked"] = wanted["2.num_batches_tracked"]
    assert (
        error(flat(found[name] for name in wanted) - start, flat(wanted.values()) - start)
        < tolerance
    )


def learn_a_teacher(rank, settings):
    torch.manual_seed(0)
    teacher, model = (
        torch.randn(100, 10),
        nn.Sequential(nn.Linear(100, 1000), nn.ReLU(), nn.Linear(1000, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    diloco = DiLoCo(model, 15, ratio=200, **settings)
    torch.manual_seed(1 + rank)
    for inputs in torch.randn(300, 32, 100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1)).backward()
        optimizer.step()
        diloco.step()
    inputs = torch.randn(2000, 100)
    return nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1)).item()


def test_the_compressed_default_trains_better_than_the_papers_step():
    assert run(2, learn_a_teacher, {})[0] < run(2, learn_a_teacher, {"outer_lr": 0.7})[0]


def diverge(rank, name):
    trainer = Trainer(rank, normed_model(), effort="fast")
    trainer.train(range(LOCAL_STEPS + 1))
    before, tensor = trainer.diloco.state_dict(), trainer.model.state_dict()[name]
    sound = tensor.clone()
    tensor[0] = torch.nan if rank else tensor[0]
    with pytest.raises(shoestring.NonFinite):
        trainer.diloco.sync()
    tensor.copy_(sound)
    for now, then in zip(*map(tree_leaves, (trainer.diloco.state_dict(), before)), strict=True):
        assert torch.equal(now, then) if torch.is_tensor(now) else now == then
    trainer.diloco.sync()
    return flat(trainer.model.state_dict().values())


@pytest.mark.parametrize("name", ["0.bias", "2.running_var"])
def test_a_diverged_rank_raises_on_all_and_changes_nothing(name):
    assert torch.equal(*run(2, diverge, name))


def train_in_pairs(rank):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    return Trainer(rank, normed_model(), group=pairs[rank % 2], effort="fast").train(range(3))


def test_groups_average_apart():
    first, second, third, fourth = run(4, train_in_pairs)
    assert first == third != second == fourth


def train_in_overlapping_groups(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    model = nn.Linear(4, 4)
    for group in groups[max(rank - 1, 0) : rank + 1]:
        DiLoCo(model, 1, group=group).step()
    return flat(model.parameters())


def test_ranks_may_be_in_different_numbers_of_groups():
    first, second, third = run(3, train_in_overlapping_groups)
    assert torch.equal(first, second)
    assert torch.equal(first, third)


def change_the_model_late(rank):
    trainer = Trainer(rank, normed_model(), effort="fast")
    copy.deepcopy(trainer.model).load_state_dict(normed_model(1).state_dict())
    state = trainer.diloco.state_dict()
    trainer.train(range(1))

    model = normed_model()
    diloco = DiLoCo(model, 1, effort="fast")
    model[0].load_state_dict(normed_model(1)[0].state_dict(), assign=True)
    with pytest.raises(shoestring.Error, match="load them before"):
        diloco.step()
    diloco.load_state_dict(state)
    take_local_step(model, torch.optim.SGD(model.parameters(), 0.02), rank, 0)
    diloco.step()
    agreed = flat(model.parameters())

    model[0].requires_grad_(False)
    diloco = DiLoCo(model, 1)
    model[0].requires_grad_(True)
    with pytest.raises(shoestring.Error, match=r"'0\.weight' was not trained"):
        diloco.step()
    return agreed


def test_late_loading_and_unfreezing_do_no_silent_harm():
    assert torch.equal(*run(2, change_the_model_late))


def lose_a_rank(rank):
    trainer = Trainer(rank, make_model(), effort="fast")
    dist.barrier()
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"closed|reset|Broken"):
        trainer.train(range(LOCAL_STEPS))
    return "raised"


def test_a_dead_rank_gives_an_error():
    assert run(2, lose_a_rank) == ["raised", None]


def misuse(rank):
    for cause, call in [
        ("local_steps", lambda: DiLoCo(nn.Linear(2, 2), 0)),
        ("outer_momentum", lambda: DiLoCo(nn.Linear(2, 2), 5, outer_momentum=1)),
        ("differ in their models", lambda: DiLoCo(nn.Linear(2, 2 + rank), 5)),
        ("differ in DiLoCo's settings", lambda: DiLoCo(nn.Linear(2, 2), 5 + rank)),
        ("not a real float", lambda: DiLoCo(nn.Linear(2, 2, dtype=torch.complex64), 5)),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    return "refused"


def test_bad_input_is_refused():
    assert run(2, misuse) == ["refused"] * 2
    with pytest.raises(shoestring.Error, match="init_process_group"):
        DiLoCo(nn.Linear(2, 2), 5)
