"""The hook's residual follows what a program does with its gradients."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ranks import error, flat, own_in, run, through_a_file
from shoestring.torch import compress_gradients


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(48, 96), nn.Tanh(), nn.Linear(96, 48))


class Loop:
    def __init__(self, rank, model=None, optimizer=None, ddp=None, **settings):
        self.rank, self.model = rank, small_model() if model is None else model
        self.ddp = DistributedDataParallel(self.model, **(ddp or {}))
        self.hook = compress_gradients(self.ddp, **({"ratio": 50} | settings))
        self.optimizer = (optimizer or (lambda own: torch.optim.SGD(own, 0.3)))(
            self.model.parameters()
        )

    def loss(self, step, ddp=None):
        inputs = torch.randn(32, 48, generator=torch.Generator().manual_seed(9 * step + self.rank))
        return ((self.ddp if ddp is None else ddp)(inputs) - inputs.roll(1, 1)).square().mean()

    def weights(self):
        return flat(self.model.parameters())

    def residual(self):
        residuals = own_in(self.hook.state_dict())["residuals"]
        return flat(residuals[name] for name, _ in self.model.named_parameters())


def update(loop, how):
    if how == "by hand":
        with torch.no_grad():
            for parameter in loop.model.parameters():
                parameter.sub_(0.3 * parameter.grad)
    else:
        loop.optimizer.step()


def discard_passes(rank, how, to_none, sharded):
    ends = []
    for is_synced in (False, True):
        loop = Loop(rank, sharded=sharded, ddp={"gradient_as_bucket_view": not to_none})
        for step in range(6):

            def closure(loop=loop, step=step):
                loop.model.zero_grad(to_none)
                loop.loss(step).backward()

            if how == "closure":
                loop.optimizer.step(closure)
            else:
                closure()
                update(loop, how)
            with contextlib.nullcontext() if is_synced else loop.ddp.no_sync():
                (-50 * loop.loss(100 + step)).backward()
        ends.append(torch.cat([loop.weights(), loop.residual()]))
    return torch.equal(*ends)


@pytest.mark.parametrize(
    ("how", "to_none", "sharded"),
    [
        ("step", True, False),
        ("step", False, True),
        ("closure", True, False),
        ("by hand", True, False),
    ],
)
def test_a_backward_pass_that_is_thrown_away_leaves_no_trace(how, to_none, sharded):
    assert run(2, discard_passes, how, to_none, sharded) == [True, True]


def account(rank, passes, layout):
    """Gives what the optimizer got, what plain DDP would have given it, and what is owed."""
    model = nn.Sequential(
        nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 40, 3), nn.Flatten(), nn.Linear(160, 48)
    )
    loop = Loop(rank, model.to(memory_format=layout), lambda own: torch.optim.SGD(own, 0), ratio=30)
    plain = DistributedDataParallel(copy.deepcopy(loop.model))
    got = wanted = 0
    for step, factor in enumerate([0.5, 1, 0.3, 0.1, 0.2, 2, -1]):
        for ddp in loop.ddp, plain:
            ddp.zero_grad()
            for part in range(passes):
                loop.loss(10 * step + part, ddp).backward()
            for parameter in ddp.parameters():
                parameter.grad.mul_(factor)
        loop.optimizer.step()
        got += flat(
            parameter.grad.permute(in_memory(parameter)) for parameter in loop.ddp.parameters()
        )
        wanted += flat(
            parameter.grad.permute(in_memory(parameter)) for parameter in plain.parameters()
        )
    return got, wanted, loop.residual()


def in_memory(tensor):
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


@pytest.mark.parametrize(
    ("passes", "layout"), [(1, torch.contiguous_format), (3, torch.channels_last)]
)
def test_what_is_owed_is_scaled_as_the_gradient_was(passes, layout):
    (got, wanted, first), (_, _, second) = run(2, account, passes, layout)
    assert error(got, wanted) > 0.01
    assert error(got + (first + second) / 2, wanted) < 1e-4


class Constant(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(40, 40) for _ in range(4))

    def forward(self, gradients):
        return sum((w * each).sum() for w, each in zip(self.weights, gradients, strict=True))


def add_up_passes(rank, how):
    loop = Loop(rank, Constant(), lambda own: torch.optim.SGD(own, 1), ratio=60)
    weights, sizes = list(loop.model.weights), torch.tensor([1, 1, 0.1, 0.001]).view(4, 1, 1)
    parts = torch.randn(3, 4, 40, 40, generator=torch.Generator().manual_seed(0)) * sizes
    mask = (torch.arange(40) >= 37).view(40, 1) if how == "masked" else torch.tensor(True)
    for _ in range(60):
        loop.optimizer.zero_grad(how != "zeroed")
        totals = torch.zeros(4, 40, 40)
        for part in parts:
            loop.ddp(part).backward()
            if how == "in its own tensors":
                totals += torch.stack([weight.grad for weight in weights])
                loop.optimizer.zero_grad()
        for weight, total in zip(weights, totals, strict=True):
            weight.grad = total if weight.grad is None else weight.grad * mask
        loop.optimizer.step()
    wanted = -60 * parts.sum(0) * mask
    return max(error(w.detach(), each) for w, each in zip(weights, wanted, strict=True))


@pytest.mark.parametrize("how", ["in place", "zeroed", "in its own tensors", "masked"])
def test_every_tensor_gets_the_sum_of_its_passes(how):
    assert run(1, add_up_passes, how)[0] < 0.15


def survive_bad_batches(rank, clip, how):
    loop, losses = Loop(rank, optimizer=lambda own: torch.optim.Adam(own, 3e-3)), []
    for step in range(70):
        loop.model.zero_grad()
        losses.append(loop.loss(step))
        (losses[-1] * (1e5 if step in (40, 41) and rank == 1 else 1)).backward()
        if clip == "norm":
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.3)
        else:
            nn.utils.clip_grad_value_(loop.model.parameters(), 0.02)
        update(loop, how)
        if step == 39:
            usual = loop.residual().norm()
        if step == 45:
            afterwards = loop.residual().norm()
    return float(afterwards / usual), float((losses[-1] / losses[39]).detach())


@pytest.mark.parametrize(
    ("clip", "how"), [("norm", "step"), ("value", "step"), ("norm", "by hand")]
)
def test_a_bad_batch_is_clipped_in_the_residual_too(clip, how):
    for growth, progress in run(2, survive_bad_batches, clip, how):
        assert growth < 5
        assert progress < 0.9


def scale_unannounced(rank, is_fused):
    ends = []
    for is_given in (True, False):
        scaler = torch.amp.GradScaler("cpu", growth_interval=10)
        adam = lambda own: torch.optim.Adam(own, 3e-3, fused=is_fused)  # noqa: E731
        loop = Loop(rank, optimizer=adam, scaler=scaler if is_given else None)
        for step in range(50):
            loop.optimizer.zero_grad()
            scaler.scale(loop.loss(step) * (torch.inf if 20 <= step < 30 else 1)).backward()
            scaler.step(loop.optimizer)
            scaler.update()
        ends.append([loop.loss(99).item(), float(loop.residual().norm())])
    return ends


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_scaler_need_not_be_named(is_fused):
    given, found = run(1, scale_unannounced, is_fused)[0]
    assert found[0] == pytest.approx(given[0], rel=0.05)
    assert found[1] == pytest.approx(given[1], rel=0.5)


def resume_while_clipping(rank):
    def train(loop, steps):
        for step in steps:
            loop.optimizer.zero_grad()
            loop.loss(step).backward()
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.05)
            loop.optimizer.step()
        return loop

    first, second = train(Loop(rank), range(3)), Loop(rank)
    for part in ("model", "hook"):
        getattr(second, part).load_state_dict(through_a_file(getattr(first, part).state_dict()))
    return torch.equal(*(train(loop, range(3, 6)).weights() for loop in (first, second)))


def test_a_run_that_clips_resumes_to_the_same_bits():
    assert run(2, resume_while_clipping) == [True, True]


class Faint(nn.Module):
    """One branch is behind a layer scale, so its gradients are a millionth of the other's."""

    def __init__(self):
        super().__init__()
        self.loud, self.faint = small_model(), small_model()

    def forward(self, inputs):
        return self.loud(inputs) + 1e-6 * self.faint(inputs)


def train_faint_branch(rank, sharded):
    loop = Loop(rank, Faint(), lambda own: torch.optim.Adam(own, 1e-3, eps=1e-16), sharded=sharded)
    starts = copy.deepcopy(list(loop.model.parameters()))
    for step in range(30):
        loop.optimizer.zero_grad()
        loop.loss(step).backward()
        loop.optimizer.step()
    moves = [
        (now - start).detach().norm()
        for now, start in zip(loop.model.parameters(), starts, strict=True)
    ]
    return min(float(faint / loud) for loud, faint in zip(moves[:4], moves[4:], strict=True))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_tensor_with_tiny_gradients_trains_like_the_others(sharded):
    assert min(run(2, train_faint_branch, sharded)) > 0.5


def run_out_of_data(rank, counts_all, sharded):
    lasts = []
    for has_hook in (False, True):
        loop = Loop(rank, ratio=0.5, sharded=sharded)
        ddp = loop.ddp if has_hook else DistributedDataParallel(small_model())
        with ddp.join(divide_by_initial_world_size=counts_all):
            for step in range(1 + rank):
                ddp.zero_grad()
                loop.loss(step, ddp).backward()
        lasts.append(flat(parameter.grad for parameter in ddp.parameters()))
    return error(lasts[1], lasts[0])


@pytest.mark.parametrize(("counts_all", "sharded"), [(True, False), (False, False), (False, True)])
def test_ranks_that_have_joined_count_as_they_do_without_the_hook(counts_all, sharded):
    assert max(run(3, run_out_of_data, counts_all, sharded)) < 1e-5


def use_another_form(rank, form):
    loop = Loop(rank)
    if form == "scripted":
        other = Loop(rank, torch.jit.script(small_model())).ddp
    elif form == "compiled":
        other = torch.compile(Loop(rank).ddp, backend="eager")
    elif form == "copied":
        other = copy.deepcopy(copy.deepcopy(loop.ddp))
    else:
        torch.save(loop.ddp, file := io.BytesIO())
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for ddp in loop.ddp, other:
        optimizer = torch.optim.SGD(ddp.parameters(), 0.3)
        for step in range(4):
            optimizer.zero_grad()
            loop.loss(step, ddp).backward()
            optimizer.step()
    return error(flat(other.parameters()), loop.weights())


@pytest.mark.parametrize("form", ["scripted", "compiled", "copied", "pickled"])
def test_other_forms_of_a_model_have_the_hook(form):
    assert max(run(2, use_another_form, form)) < 1e-5
