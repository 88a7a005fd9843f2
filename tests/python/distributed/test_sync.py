"""Sync, on real gloo ranks."""

import copy
import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoestring
from ranks import error, flat, loss_of, make_model, needs_gpu, own_in, run, through_a_file
from shoestring.torch import Sync


def normed_model(seed=0):
    return make_model(seed)[:2].append(nn.BatchNorm1d(400)).append(nn.Linear(400, 400))


def wide_model(seed=0):
    """It has several parts, and a tensor that is cut among them."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(400, 2000), nn.Tanh(), nn.Linear(2000, 400))


class Trainer:
    def __init__(self, rank, model, **settings):
        self.rank, self.model = rank, model
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
        self.sync = Sync(model, self.optimizer, **settings)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.model, self.rank, step).backward()
            self.optimizer.step()
        return self

    def finish(self):
        self.sync.finish()
        return shoestring.fingerprint(self.model.state_dict())


def train_and_resume(rank, make, ratio, dtype=torch.float32, device="cpu"):
    before = loss_of(make(0), 9, 9).item()
    wanted = Trainer(rank, make(rank).to(device, dtype), ratio=ratio).train(range(30)).finish()
    resumed = Trainer(rank, make(0).to(device, dtype), ratio=ratio)
    for step in range(30):  # so that some states have meetings under way
        if 12 <= step < 19:
            saved = resumed
            resumed = Trainer(rank, make(9).to(device, dtype), ratio=77)
            for part in ("model", "optimizer", "sync"):
                state = through_a_file(getattr(saved, part).state_dict())
                getattr(resumed, part).load_state_dict(state)
        resumed.train([step])
    assert resumed.finish() == wanted
    assert resumed.sync.ratio == ratio
    assert resumed.sync.stats().steps == 30
    assert loss_of(resumed.model, 9, 9).item() < 0.9 * before
    return wanted


@pytest.mark.parametrize(
    ("count", "make", "ratio", "dtype"),
    [
        (2, normed_model, 300, torch.float32),
        (2, normed_model, 3, torch.bfloat16),
        (2, normed_model, 100, torch.float64),
        (3, wide_model, 500, torch.float32),
        (5, normed_model, 100, torch.float32),
    ],
)
def test_ranks_end_alike_and_a_resumed_run_equals_an_unbroken_one(count, make, ratio, dtype):
    assert len(set(run(count, train_and_resume, make, ratio, dtype))) == 1


@needs_gpu
def test_cuda_models_train():
    assert len(set(run(2, train_and_resume, wide_model, 300, torch.float32, "cuda"))) == 1


def train_unevenly_fast(rank, pause):
    trainer = Trainer(rank, wide_model(), ratio=300)
    for step in range(12):
        time.sleep(pause * (step % 2 == rank))
        trainer.train([step])
    return trainer.finish()


def test_the_result_does_not_depend_on_timing():
    assert run(2, train_unevenly_fast, 0) == run(2, train_unevenly_fast, 0.1)


def descend(rank, ratio):
    model = make_model()[:2]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trained = model if ratio else nn.parallel.DistributedDataParallel(model)
    sync = ratio and Sync(model, optimizer, ratio=ratio)
    for step in range(60):
        optimizer.zero_grad()
        loss_of(trained, rank, step).backward()
        optimizer.step()
    if sync:
        sync.finish()
    return flat(model.parameters()) - flat(make_model()[:2].parameters())


def test_a_low_ratio_comes_close_to_ddp():
    assert error(run(2, descend, 2)[0], run(2, descend, None)[0]) < 0.05


def count_bytes(rank, ratio):
    trainer = Trainer(rank, make_model(), ratio=ratio)
    nbytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    for step in range(60):
        assert trainer.train([step]).sync.stats().bytes_sent <= (step + 1) * nbytes / ratio
    trainer.finish()
    first = trainer.sync.stats().bytes_sent
    assert 0.6 * 60 * nbytes / ratio < first <= 60 * nbytes / ratio + 8

    trainer.sync.ratio = 2 * ratio
    trainer.train(range(60, 140)).finish()
    assert 0.5 * 40 * nbytes / ratio < trainer.sync.stats().bytes_sent - first
    assert trainer.sync.stats().bytes_sent <= 100 * nbytes / ratio + 16
    return trainer.finish()


@pytest.mark.parametrize(("count", "ratio"), [(2, 3000), (3, 1000), (6, 600)])
def test_a_rank_sends_its_budget_to_all_others_together(count, ratio):
    assert len(set(run(count, count_bytes, ratio))) == 1


def finish_often(rank):
    alone, often = (Trainer(rank, normed_model(), ratio=1000) for _ in range(2))
    alone.sync.close()
    often.finish()
    assert error(flat(often.model.parameters()), flat(normed_model().parameters())) < 1e-6
    fingerprints = [often.train(range(step, step + 20)).finish() for step in range(0, 80, 20)]
    assert often.finish() == fingerprints[-1]
    assert loss_of(often.model, 9, 9) < 1.3 * loss_of(alone.train(range(80)).model, 9, 9)
    assert often.sync.stats().residual > 1
    assert often.model[2].num_batches_tracked == 81
    return fingerprints


def test_training_goes_on_after_finish():
    first, second = run(2, finish_often)
    assert first == second
    assert len(set(first)) == 4


def finish_after_one_step(rank):
    model = wide_model()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    sync, start = Sync(model, optimizer, ratio=3), flat(model.parameters())
    for parameter in model.parameters():
        parameter.data += 1
    optimizer.step()
    sync.finish()
    for parameter in model.parameters():
        parameter.data += 1
    sync.finish()
    for _ in range(4):
        optimizer.step()
    sync.finish()
    return float((flat(model.parameters()) - start - 2).abs().max())


def test_finish_loses_no_update():
    assert run(2, finish_after_one_step)[0] < 0.01


def finish_without_steps(rank):
    trainer = Trainer(rank, normed_model(), ratio=300).train(range(10))
    trainer.finish()
    weights = flat(trainer.model.parameters())
    loss_of(trainer.model, rank, 0)  # which moves BatchNorm's statistics
    fingerprint = trainer.finish()
    assert torch.equal(flat(trainer.model.parameters()), weights)
    return fingerprint, trainer.train(range(10 * rank)).finish()


def test_finish_meets_even_if_a_rank_has_taken_no_step():
    first, second = run(2, finish_without_steps)
    assert first == second


def average_a_teacher(rank):
    model = make_model()
    model.teacher = nn.Parameter(torch.zeros(200_000), requires_grad=False)
    trainer = Trainer(rank, model).train(range(10))
    model.teacher.data.normal_(rank)
    trainer.finish()
    before = trainer.sync.stats().bytes_sent
    return (trainer.train(range(40)).sync.stats().bytes_sent - before) / (40 * 2566)


def test_meetings_go_on_while_a_large_finish_is_paid_for():
    assert all(0.5 < share < 0.8 for share in run(2, average_a_teacher))


def resume_from_different_steps(rank, apart):
    trainer, states = Trainer(rank, make_model(), ratio=300).train(range(10)), []
    for _ in range(2):
        states.append(trainer.sync.state_dict())
        trainer.train(range(apart)).finish()
    trainer = Trainer(rank, make_model(), ratio=300)
    trainer.sync.load_state_dict(states[rank])
    with pytest.raises(shoestring.Error, match="saved together"):
        trainer.train(range(20)).finish()
    return "raised"


def test_states_of_different_steps_are_noticed():
    assert run(2, resume_from_different_steps, 12) == ["raised"] * 2


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()


def step_a_wrapper(rank):
    model = nn.Linear(4, 4)
    optimizer = Wrapper(torch.optim.SGD(model.parameters()))
    sync = Sync(model, optimizer, ratio=10)
    for _ in range(7):
        optimizer.step()
    return sync.stats().steps, sync.stats().lag


def test_a_wrapper_is_looked_into_and_lag_grows_while_nothing_is_sent():
    assert run(2, step_a_wrapper) == [(7, 7)] * 2


def make_many(rank):
    counts = []
    for _ in range(4):
        trainer = Trainer(rank, make_model()[:1]).train(range(2))
        trainer.finish()
        trainer.sync.close()
        counts.append(psutil.Process().num_fds())
    return counts[-1] - counts[0]


def test_closing_leaves_no_sockets():
    assert run(2, make_many) == [0, 0]


def take_uneven_steps(rank):
    trainer = Trainer(rank, wide_model(), ratio=300)
    fingerprints = [trainer.train(range(3 + 9 * rank)).finish()]
    for step in range(12):
        trainer.train([step])
        dist.barrier()  # which would hang if the ranks' turns were still far apart
    return [*fingerprints, trainer.finish()]


def test_ranks_may_take_different_numbers_of_steps():
    first, second, third = run(3, take_uneven_steps)
    assert first == second == third


def scale_losses(rank, settings, overflows):
    model = make_model()[:2]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **settings)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    scaler = torch.amp.GradScaler("cpu", enabled=overflows is not None)
    sync = Sync(model, optimizer, ratio=10)
    for step in range(12):
        optimizer.zero_grad()
        for half in range(2):
            scaler.scale(loss_of(model, rank, 2 * step + half)).backward()
        if rank == 1 and step in (overflows or ()):
            model[0].bias.grad[0] = torch.inf
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        dist.barrier()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    sync.finish()
    assert sync.stats().steps == 12
    assert optimizer.state[model[0].bias]["step"] == 12 - rank * len(overflows or ())
    return flat(model.parameters())


@pytest.mark.parametrize("settings", [{}, {"fused": True}])
def test_a_scaler_may_skip_steps_on_one_rank(settings):
    first, second = run(2, scale_losses, settings, range(1, 7))
    assert torch.equal(first, second)
    assert first.isfinite().all()


class Subclassed(torch.optim.SGD):
    def step(self):
        super().step()


def count_steps_of_a_subclass(rank):
    model = make_model()
    torch.optim.SGD(model.parameters())  # torch now wraps the parent's step as well
    optimizer = Subclassed(model.parameters())
    sync = Sync(model, optimizer)
    optimizer.step()
    return sync.stats().steps


def test_a_step_that_calls_its_parents_counts_once():
    assert run(2, count_steps_of_a_subclass) == [1, 1]


def test_a_scaler_that_skips_nothing_changes_nothing():
    assert torch.equal(run(2, scale_losses, {}, ())[0], run(2, scale_losses, {}, None)[0])


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
        self.first, self.tied, self.frozen = (nn.Linear(400, 400) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.scalar, self.empty = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0, 3))
        self.unused = nn.Parameter(torch.randn(5).bfloat16())
        self.register_buffer("mask", torch.full((100, 100), -torch.inf))

    def forward(self, inputs):
        self.teacher += inputs[0, :3]
        extra = self.convolution(inputs.view(-1, 4, 10, 10)).mean()
        return self.scalar * self.tied(self.frozen(self.first(inputs))) + extra


def train_odd(rank):
    model, start = Odd(rank), Odd(0).state_dict()
    outside = nn.Parameter(torch.full((2,), float(rank)))
    optimizer = torch.optim.Adam([*model.parameters(), outside], 1e-3)
    sync = Sync(model, optimizer, ratio=50)
    assert shoestring.fingerprint(model.state_dict()) == shoestring.fingerprint(start)
    for step in range(40):
        optimizer.zero_grad()
        (loss_of(model, rank, step) + outside.sum()).backward()
        optimizer.step()
    sync.finish()
    now = model.state_dict()
    unchanged = {name for name in start if torch.equal(start[name], now[name])}
    assert unchanged == {"frozen.weight", "frozen.bias", "empty", "unused", "mask"}
    assert model.tied.weight is model.first.weight
    assert model.convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert (outside < 0).all()
    return shoestring.fingerprint(now | {"outside": outside})


def test_any_model_works():
    assert len(set(run(2, train_odd))) == 1


def train_at_two_rates(rank):
    model = make_model()
    groups = [{"params": model[:2].parameters(), "lr": 1e-6}, {"params": model[2:].parameters()}]
    optimizer = torch.optim.Adam(groups, 1e-3)
    sync = Sync(model, optimizer, ratio=1000)
    for step in range(200):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    sync.finish()
    assert "0.weight" not in sync.stats().starved
    return float((model[0].weight - make_model()[0].weight).detach().square().mean().sqrt())


def test_a_tensor_with_a_low_learning_rate_is_trained():
    assert 3e-6 < run(2, train_at_two_rates)[0] < 3e-4


def train_alone(rank):
    trainer, plain = Trainer(rank, normed_model(), ratio=3000), Trainer(rank, normed_model())
    plain.sync.close()
    wanted = shoestring.fingerprint(plain.train(range(20)).model.state_dict())
    assert trainer.train(range(20)).finish() == wanted
    return trainer.sync.stats().bytes_sent, plain.sync.stats().steps


def test_one_rank_trains_as_without_it():
    assert run(1, train_alone) == [(0, 0)]


def train_in_pairs(rank):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    return Trainer(rank, normed_model(), group=pairs[rank % 2]).train(range(15)).finish()


def test_groups_train_apart():
    first, second, third, fourth = run(4, train_in_pairs)
    assert first == third != second == fourth


def fit_links(rank):
    ratios = []
    for link, steps in (("1 Mbit/s", 12), ("1Tbit", 12), ("1Mbit", 2)):
        trainer = Trainer(rank, make_model(), link=link)
        assert trainer.sync.ratio is None
        for step in range(steps):
            time.sleep(0.05 * rank)
            trainer.train([step])
        ratios.append((trainer.finish(), trainer.sync.ratio))
    return ratios


def test_a_link_sets_one_ratio_for_all_ranks():
    first, second = run(2, fit_links)
    assert first == second
    (_, slow), (_, fast), (_, brief) = first
    # A step of the slower rank takes 0.05 s or more, and half of the link is used.
    assert fast < slow <= 2_566_400 / (0.5 * 0.05 * 125_000)
    assert brief > fast


def lose_a_rank(rank):
    trainer = Trainer(rank, make_model())
    dist.barrier()
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"closed|reset|Broken"):
        trainer.train(range(30))
    return "raised"


def test_a_dead_rank_gives_an_error():
    assert run(2, lose_a_rank) == ["raised", None]


def schedule_in(state):
    return dict(own_in(state)["notes"]["whole"])["schedule"]


def load_wrong_states(rank):
    trainer = Trainer(rank, make_model(), ratio=300).train(range(9))
    before, everyones = trainer.sync.state_dict(), [None, None]
    dist.all_gather_object(everyones, before)
    damaged = copy.deepcopy(before)
    schedule_in(damaged)[20] ^= 1
    for cause, state in [
        ("each rank saves and loads its own", everyones[1 - rank]),
        ("only one of the saved", Trainer(rank, normed_model()).sync.state_dict()),
        ("'0.weight'", Trainer(rank, make_model().bfloat16()).sync.state_dict()),
        ("damaged|checksum", damaged),
        ("not whole", before | {"ranks": None}),
        ("not the state dict", trainer.optimizer.state_dict()),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            trainer.sync.load_state_dict(state)
    assert torch.equal(schedule_in(trainer.sync.state_dict()), schedule_in(before))
    return trainer.finish()


def test_a_wrong_state_is_refused_and_changes_nothing():
    assert len(set(run(2, load_wrong_states))) == 1


def misuse(rank):
    def make(model=None, **settings):
        return Trainer(rank, model or nn.Linear(400, 400), **settings)

    def load_late():
        trainer = make()
        trainer.model.load_state_dict(trainer.model.state_dict())
        trainer.train([0])

    def unfreeze():
        model = normed_model()
        model[0].requires_grad_(False)
        trainer = make(model)
        model.requires_grad_(True)
        trainer.train([0])

    def add_a_group():
        trainer = make()
        trainer.optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})
        trainer.train([0])

    def finish_after_closing():
        sync = make().sync
        sync.close()
        sync.finish()

    def make_a_second():
        trainer = make()
        Sync(trainer.model, trainer.optimizer)

    def set_ratio(ratio):
        make().sync.ratio = ratio

    broken = nn.Linear(2, 2)
    broken.bias.data[0] = torch.inf
    for cause, call in [
        ("new parameters", add_a_group),
        ("has been closed", finish_after_closing),
        ("has a Sync already", make_a_second),
        ("pace must be", lambda: make(pace=2)),
        ("samples must be", lambda: make(samples=0)),
        ("expected a torchft.Manager", lambda: make(manager=3)),
        ("not both", lambda: make(ratio=10, link="1Mbit")),
        ("above 0", lambda: make(ratio=0)),
        ("above 0", lambda: set_ratio(float("nan"))),
        ("must be a number", lambda: make(ratio="100")),
        ("million steps", lambda: make(ratio=1e12)),
        *(("rate in bits", lambda link=link: make(link=link)) for link in ("5MB", "5MBps", 5e6)),
        ("differ in Sync's ratio", lambda: make(ratio=100 + rank)),
        ("differ in the new ratio", lambda: set_ratio(100 + rank)),
        ("differ in their models", lambda: make(nn.Linear(2, 2 + rank))),
        ("complex64", lambda: make(nn.Linear(2, 2, dtype=torch.complex64))),
        ("no values yet", lambda: make(nn.LazyLinear(2))),
        ("no parameter that requires", lambda: make(nn.Linear(2, 2).requires_grad_(False))),
        ("'bias' holds a NaN", lambda: make(broken)),
        ("leave DDP out", lambda: make(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))),
        ("none of this model's", lambda: Sync(broken, torch.optim.SGD(make_model().parameters()))),
        ("expected a torch optimizer", lambda: Sync(broken, None)),
        ("load them before", load_late),
        ("was frozen", unfreeze),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    return "refused"


def test_bad_input_is_refused():
    assert run(2, misuse) == ["refused"] * 2
    with pytest.raises(shoestring.Error, match="init_process_group"):
        Trainer(0, nn.Linear(2, 2))
