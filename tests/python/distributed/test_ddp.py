"""The DDP hook, on real gloo ranks."""

import copy
import io
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shoestring
from ranks import error, flat, loss_of, make_model, needs_gpu, own_in, run, through_a_file
from shoestring.torch import compress_gradients
from shoestring.torch._sync.gloo import GlooChannel

ROUTES = pytest.mark.parametrize(
    ("count", "sharded"), [(2, False), (4, False), (2, True), (4, True)]
)


class Trainer:
    def __init__(self, rank, model=None, ddp=None, **settings):
        self.rank, self.model = rank, make_model() if model is None else model
        self.ddp = DistributedDataParallel(self.model, **(ddp or {}))
        self.hook = compress_gradients(self.ddp, **settings)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02, 0.5)

    def gradient(self, step, factor=1.0):
        self.optimizer.zero_grad()
        (loss_of(self.ddp, self.rank, step) * factor).backward()
        return flat(parameter.grad for parameter in self.model.parameters())

    def train(self, steps):
        """Gives the model's fingerprint after each step."""
        fingerprints = []
        for step in steps:
            self.gradient(step)
            self.optimizer.step()
            fingerprints.append(shoestring.fingerprint(self.model.state_dict()))
        return fingerprints

    def residual(self):
        residuals = own_in(self.hook.state_dict())["residuals"]
        return flat(residuals[name] for name, _ in self.model.named_parameters())


def true_gradient(step, ranks, model=None):
    model = model or make_model()
    loss = sum(loss_of(model, rank, step) for rank in range(ranks)) / ranks
    return flat(torch.autograd.grad(loss, list(model.parameters())))


def train_and_resume(rank, settings, dtype=torch.float32, device="cpu"):
    def trainer():
        return Trainer(rank, make_model().to(device, dtype), **settings)

    unbroken, first, second = trainer(), trainer(), trainer()
    before = float(loss_of(unbroken.model, 9, 0).detach())
    fingerprints = unbroken.train(range(6))
    assert loss_of(unbroken.model, 9, 0) < 0.9 * before

    resumed = first.train(range(3))
    for part in ("model", "optimizer", "hook"):
        getattr(second, part).load_state_dict(through_a_file(getattr(first, part).state_dict()))
    assert resumed + second.train(range(3, 6)) == fingerprints
    return fingerprints


@ROUTES
def test_replicas_stay_identical_and_a_resumed_run_equals_an_unbroken_one(count, sharded):
    first, *others = run(count, train_and_resume, {"sharded": sharded, "effort": "fast"})
    assert len(set(first)) == 6
    assert others == [first] * (count - 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_train(dtype):
    first, second = run(2, train_and_resume, {}, dtype)
    assert first == second


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "backend"), [(2, "gloo"), (1, "nccl")])
def test_cuda_models_train(count, backend, dtype):
    results = run(count, train_and_resume, {"sharded": True}, dtype, "cuda", backend=backend)
    assert len(results[0]) == 6
    assert results == results[:1] * count


def account(rank, sharded, device="cpu"):
    trainer = Trainer(rank, make_model().to(device), ratio=300, sharded=sharded)
    return sum(trainer.gradient(step) for step in range(4)), trainer.residual()


def assert_nothing_is_lost(results):
    received, wanted = results[0][0], sum(true_gradient(step, len(results)) for step in range(4))
    owed = sum(residual for _, residual in results) / len(results)
    assert 0.01 < error(received, wanted) < 0.7
    assert error(received + owed, wanted) < 1e-5


@ROUTES
def test_residuals_follow_their_parameters_and_hold_all_that_is_owed(count, sharded):
    assert_nothing_is_lost(run(count, account, sharded))


@needs_gpu
@pytest.mark.parametrize(("count", "backend"), [(2, "gloo"), (1, "nccl")])
def test_nothing_is_lost_on_a_gpu(count, backend):
    assert_nothing_is_lost(run(count, account, False, "cuda", backend=backend))


def count_bytes(rank, sharded):
    trainer, sent = Trainer(rank, max_bytes="30kB", sharded=sharded, effort="fast"), []
    all_to_all = GlooChannel.all_to_all

    def counting(channel, outgoing, sizes, received):
        sent.append(sum(sizes) - sizes[rank])
        return all_to_all(channel, outgoing, sizes, received)

    GlooChannel.all_to_all = counting
    trainer.gradient(0)
    assert sum(sent) == trainer.hook.bytes_sent
    return sum(sent), len(sent)


def test_traffic_stops_growing_among_many_ranks():
    for sent, collectives in run(3, count_bytes, None):
        assert (sent, collectives) == (pytest.approx(2 * 30_000, abs=20), 4)
    for sent, collectives in run(5, count_bytes, None):
        assert (sent, collectives) == (pytest.approx(2 * 30_000 * 4 / 5, rel=0.02), 8)


def overflow(rank, sharded):
    clean, spoiled = (Trainer(rank, sharded=sharded, effort="fast") for _ in range(2))
    assert torch.equal(clean.gradient(0), spoiled.gradient(0))
    # Only the last bucket of one rank overflows, and the others are huge.
    hook = spoiled.model[0].weight.register_hook(lambda grad: grad * (torch.inf if rank else 1))
    assert not spoiled.gradient(7, factor=1e30).isfinite().all()
    hook.remove()
    return all(torch.equal(clean.gradient(step), spoiled.gradient(step)) for step in (1, 2))


@pytest.mark.parametrize("sharded", [False, True])
def test_an_overflow_reaches_every_rank_and_leaves_no_trace(sharded):
    assert run(3, overflow, sharded) == [True] * 3


def scale_losses(rank, device):
    scaler = torch.amp.GradScaler(
        device, init_scale=2.0**127, backoff_factor=2**-60, growth_interval=1
    )
    scaled = Trainer(rank, make_model().to(device), scaler=scaler, effort="fast")
    plain = Trainer(rank, make_model().to(device), effort="fast")
    for step in (9, 0, 1, 2):  # The first overflows, and then the scale doubles with each.
        scaled.optimizer.zero_grad()
        scaler.scale(loss_of(scaled.ddp, rank, step) * (1e6 if step == 9 else 1)).backward()
        scaler.step(scaled.optimizer)
        scaler.update()
    return shoestring.fingerprint(scaled.model.state_dict()) == plain.train(range(3))[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_loss_scaling_changes_nothing(device):
    assert run(2, scale_losses, device) == [True, True]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.side = nn.Linear(400, 400), nn.Linear(400, 400)
        self.frozen = nn.Parameter(torch.ones(400), requires_grad=False)
        self.gain, self.uses_side = nn.Parameter(torch.tensor(1.0)), True

    def forward(self, inputs):
        hidden = self.trunk(inputs) * self.gain * self.frozen
        return self.side(hidden) if self.uses_side else hidden


def leave_a_branch_out(rank, sharded):
    model = Branches()
    trainer = Trainer(rank, model, {"find_unused_parameters": True}, sharded=sharded)
    gradients, residuals = [], []
    for step, model.uses_side in enumerate([True, False, rank == 1]):
        model.zero_grad()
        loss_of(trainer.ddp, rank, step).backward()
        gradients.append(model.side.weight.grad)
        residuals.append(own_in(trainer.hook.state_dict())["residuals"]["side.weight"])
    assert gradients[1] is None
    assert residuals[0].any()
    assert torch.equal(residuals[0], residuals[1])
    return gradients[2]


@pytest.mark.parametrize("sharded", [False, True])
def test_an_unused_parameter_keeps_its_residual(sharded):
    first, second = run(2, leave_a_branch_out, sharded)
    assert first.any(dim=1).all()
    assert torch.equal(first, second)


def accumulate(rank, ddp):
    trainer = Trainer(rank, ddp=ddp, ratio=0.5)
    for _ in range(3):
        trainer.gradient(5)
    trainer.optimizer.zero_grad()
    with trainer.ddp.no_sync():
        loss_of(trainer.ddp, rank, 0).backward()
    loss_of(trainer.ddp, rank, 1).backward()
    return flat(parameter.grad for parameter in trainer.model.parameters())


@pytest.mark.parametrize("ddp", [{}, {"gradient_as_bucket_view": True, "static_graph": True}])
def test_gradients_accumulate_under_no_sync(ddp):
    first, second = run(2, accumulate, ddp)
    assert torch.equal(first, second)
    assert error(first, true_gradient(0, 2) + true_gradient(1, 2)) < 1e-5


def train_odd_model(rank):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (4, 10, 10)), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
    model = nn.Sequential(*layers, layers[1], nn.Flatten()).to(memory_format=torch.channels_last)
    trainer = Trainer(rank, model, sharded=True)
    before = float(loss_of(model, 9, 0).detach())
    with trainer.ddp.join():
        trainer.train(range(10 + 3 * rank))
    assert loss_of(model, 9, 0) < before / 2
    return flat(model.parameters())


def test_a_tiny_tied_channels_last_model_trains_on_uneven_data():
    assert torch.equal(*run(2, train_odd_model))


def copy_the_model(rank):
    trainer = Trainer(rank, effort="fast")
    torch.save(trainer.ddp, io.BytesIO())
    twin = copy.deepcopy(trainer.ddp)
    compress_gradients(torch.compile(twin, backend="eager"), effort="fast")
    loss_of(twin, rank, 0).backward()
    return torch.equal(flat(p.grad for p in twin.parameters()), trainer.gradient(0))


def test_a_copy_of_the_model_can_take_a_hook_of_its_own():
    assert run(2, copy_the_model) == [True, True]


class Recomputed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


def chain_two_models(rank):
    first, second = (Trainer(rank, Recomputed(*make_model()), effort="fast") for _ in range(2))
    for step in range(2):
        with torch.autocast("cpu"):
            loss = second.ddp(first.ddp(torch.full((4, 400), rank + step + 1.0))).sum()
        loss.backward()
    return flat(p.grad for trainer in (first, second) for p in trainer.model.parameters())


def test_two_checkpointed_models_share_a_backward_pass_under_autocast():
    assert torch.equal(*run(2, chain_two_models))


def lose_a_rank(rank):
    trainer = Trainer(rank, effort="fast")
    trainer.train(range(2))
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"closed|reset|Broken"):
        trainer.gradient(2)
    return "raised"


def test_a_dead_rank_gives_an_error():
    assert run(3, lose_a_rank) == ["raised", None, "raised"]


def wait_for_a_silent_rank(rank):
    Trainer(rank, effort="fast").train(range(2))  # Slow first steps get the default timeout.
    group = dist.new_group(timeout=timedelta(seconds=4))
    trainer = Trainer(rank, ddp={"process_group": group}, effort="fast")
    trainer.train(range(2))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 4000ms"):
            trainer.gradient(2)
    dist.barrier()
    return "raised" if rank == 0 else "silent"


def test_a_silent_rank_gives_an_error_after_the_groups_timeout():
    assert run(2, wait_for_a_silent_rank) == ["raised", "silent"]


def gather(rank):
    return GlooChannel(None).gather(b"abcde"[: 3 + 2 * rank])


def test_packets_of_3_and_5_bytes_both_arrive():
    assert run(2, gather) == [[b"abc", b"abcde"]] * 2


def misuse(rank):
    def ddp():
        return DistributedDataParallel(nn.Linear(40, 40))

    trainer = Trainer(rank, effort="fast")
    trainer.gradient(0)
    state, before = trainer.hook.state_dict(), trainer.residual()
    broken = {name: torch.zeros_like(tensor) for name, tensor in own_in(state)["residuals"].items()}
    broken["0.bias"] = torch.zeros(3)

    def with_own(number, **fields):
        return state | {"own": {f"rank {number}": own_in(state) | fields}}

    sparse = DistributedDataParallel(nn.Embedding(4, 4, sparse=True))
    frozen = ddp()
    frozen.module.bias.requires_grad_(False)
    compress_gradients(frozen)
    frozen.module.bias.requires_grad_(True)
    with pytest.raises((shoestring.Error, RuntimeError), match="freeze parameters before"):
        frozen(torch.ones(40)).sum().backward()
    for cause, call in [
        ("DistributedDataParallel model", lambda: compress_gradients(nn.Linear(1, 1))),
        ("already has", lambda: compress_gradients(trainer.ddp)),
        ("sparse=False", lambda: compress_gradients(sparse)),
        ("ratio", lambda: compress_gradients(ddp(), ratio=-1)),
        ("too small", lambda: compress_gradients(ddp(), max_bytes=10)),
        ("ranks 0 and 1 differ", lambda: compress_gradients(ddp(), ratio=2 + rank)),
        ("loads its own", lambda: trainer.hook.load_state_dict(with_own(1 - rank))),
        ("not the state dict", lambda: trainer.hook.load_state_dict({})),
        ("'0.bias'", lambda: trainer.hook.load_state_dict(with_own(rank, residuals=broken))),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    return torch.equal(trainer.residual(), before)


def test_bad_input_is_refused_and_changes_nothing():
    assert run(2, misuse) == [True, True]
