"""A model that follows a plan gives the same bits as one that does not, within its budget."""

import copy
import inspect
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import shoestring
from peak import peak_of
from shoestring.torch import fit_memory
from shoestring.torch._memory.measuring.measurer import Measurer

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


def perceptron():
    def layers():
        return nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True), nn.Dropout(0.2)

    return nn.Sequential(*(layer for _ in range(6) for layer in layers()))


def convolutions():
    def block():
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True))

    return nn.Sequential(nn.Unflatten(1, (16, 2, 2)), *(block() for _ in range(6)), nn.Flatten())


def starting_in_place():
    return nn.Sequential(nn.Identity(), nn.LeakyReLU(0.5, inplace=True), *perceptron())


def frozen_start():
    model = perceptron()
    model[:8].requires_grad_(False)
    return model


def tied():
    model = perceptron()
    model[20].weight = model[0].weight
    return model.append(model[4]).append(model[5])


def spectral():
    return nn.Sequential(
        *(
            m
            for _ in range(6)
            for m in (nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), nn.GELU())
        )
    )


def post_norm():
    """Nothing saves the tensors between these layers."""
    layers = (nn.TransformerEncoderLayer(16, 2, 256, batch_first=True) for _ in range(6))
    return nn.Sequential(nn.Unflatten(1, (4, 16)), *layers)


class Preactivated(nn.Sequential):
    """Overwrites its input."""

    def forward(self, hidden):
        return super().forward(hidden.relu_())


def preactivated():
    def block():
        return Preactivated(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    return nn.Sequential(nn.Linear(64, 64), *(block() for _ in range(6)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, pair, *, mask, scale=1.0):
        hidden, cost = pair
        hidden = self.layer(hidden, mask) * (scale + random.random() / 10)
        return {"pair": (hidden, cost + hidden.square().mean()), "note": "text"}


class Transformer(nn.Module):
    """Its blocks take and give nested values, and its loss is its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(64, 64), nn.Linear(64, 64)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.head.weight = self.embed.weight

    def forward(self, inputs, depth=None):
        hidden = self.embed(inputs).view(-1, 32, 64)
        pair, mask = (hidden, hidden.new_zeros(())), hidden.new_ones(32, 32, dtype=bool).triu(1)
        for block in self.blocks[:depth]:
            pair = block(pair, mask=mask, scale=0.9)["pair"]
        return self.head(pair[0]).square().mean() + pair[1]


class Skips(nn.Module):
    """Adds outside its stages, and uses an early output late."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6)
        )

    def forward(self, hidden):
        first = hidden = self.layers[0](hidden)
        for layer in self.layers[1:]:
            hidden = hidden + layer(hidden)
        return hidden * first


MODELS = [
    perceptron,
    convolutions,
    starting_in_place,
    frozen_start,
    tied,
    spectral,
    post_norm,
    preactivated,
    Transformer,
    Skips,
]


def batch(seed=0, rows=512, device="cpu"):
    return torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed)).to(device)


def pair_of(make, device="cpu"):
    torch.manual_seed(0)
    model = make().to(device)
    return model, copy.deepcopy(model)


def budgets_of(model, sample, **more):
    """The least, one between, and that of no recomputation."""
    chain = fit_memory(model, sample, None, **more).memory_plan.chain
    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        shoestring.recompute.plan(chain, 0)
    least, most = refusal.value.minimum, model.memory_plan.peak
    return least, (least + most) // 2, most


def train(model, context=nullcontext, rows=(512, 512), device="cpu"):
    """Accumulates gradients, and gives all that could differ."""
    torch.manual_seed(1)
    random.seed(1)
    model.zero_grad()
    losses = []
    for seed, count in enumerate(rows):
        with context():
            losses.append(model(batch(seed, count, device)).float().square().mean())
        losses[-1].backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return losses, gradients, model.state_dict(), torch.rand(3, device=device), random.random()


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_results_are_the_same_bit_for_bit(make, autocasts, device, monkeypatch):
    def context():
        return torch.autocast(device, torch.bfloat16, autocasts)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain, fitted = pair_of(make, device)
    with context():
        budgets = budgets_of(fitted, batch(device=device))
    for budget in budgets[:2]:
        with context():
            fit_memory(fitted, batch(device=device), budget)
        assert_same(train(fitted, context, device=device), train(plain, context, device=device))
        assert fitted.memory_plan.overhead > 0


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_step_stays_within_its_budget(make, device):
    (plain, fitted), inputs = pair_of(make, device), batch(rows=2048, device=device)

    def peak(model):
        def step():
            output = model(inputs)
            output.sum().backward()

        step()  # Weights' gradients are outside the budget.
        return peak_of(step, device)

    least, middle, most = budgets_of(fitted, inputs)
    assert least < 0.8 * peak(plain) < most < 1.6 * peak(plain)
    for budget in (least, middle, most):
        assert peak(fit_memory(fitted, inputs, budget)) <= budget


def test_tight_budgets_recompute_a_stage_more_than_once(capsys):
    model = perceptron()
    fit_memory(model, batch(), budgets_of(model, batch())[0])
    model[0].forward = lambda x: print("run") or nn.Linear.forward(model[0], x)
    model(batch()).sum().backward()
    runs = capsys.readouterr().out.count("run")
    assert runs == sum(op in ("CF_0", "Fe_0") for op in model.memory_plan.schedule) > 2


@pytest.mark.parametrize("make", [starting_in_place, spectral, Transformer])
def test_measuring_leaves_no_trace(make):
    (plain, fitted), sample, fired = pair_of(make), batch(), []
    for model in (plain, fitted):
        train(model)
    next(fitted.parameters()).register_hook(fired.append)
    before = torch.get_rng_state(), random.getstate()
    fit_memory(fitted, sample, "1GB")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), fired) == (before[1], [])
    assert torch.equal(sample, batch())
    assert list(fitted.state_dict()) == list(plain.state_dict())
    assert_same(fitted.state_dict(), plain.state_dict())
    assert_same(*([p.grad for p in model.parameters()] for model in (fitted, plain)))


def test_measuring_takes_about_the_least_budget(monkeypatch):
    model, sample, peaks = perceptron(), batch(rows=2048), []
    least = budgets_of(model, sample)[0]
    timed = Measurer._run_timed

    def watched(measurer, work):
        peaks.append(peak_of(lambda: work(lambda _: None)))
        return timed(measurer, work)

    monkeypatch.setattr(Measurer, "_run_timed", watched)
    fit_memory(model, sample, least)
    assert 0 < max(peaks) < 1.25 * least


def test_a_new_shape_is_planned_once():
    plain, fitted = pair_of(perceptron)
    fit_memory(fitted, batch(), budgets_of(fitted, batch())[1])
    first, rows = fitted.memory_plan, (512, 640, 32, 640)
    assert_same(train(fitted, rows=rows), train(plain, rows=rows))
    larger = fitted.memory_plan
    assert larger.overhead > 0
    assert larger is not first
    for count, plan in [(512, first), (640, larger)]:
        fitted(batch(rows=count))
        assert fitted.memory_plan is plan
    with pytest.raises(shoestring.BudgetTooSmall, match="this call of the model does not fit"):
        fitted(batch(rows=8192))
    with torch.no_grad():
        assert fitted(batch(rows=8192)).shape == (8192, 64)


def tightly_fitted(make, **more):
    plain, fitted = pair_of(make)
    return plain, fit_memory(fitted, batch(), budgets_of(fitted, batch())[0], **more)


def gradients_after(work, model):
    torch.manual_seed(1)
    random.seed(1)
    inputs = batch().requires_grad_()
    work(model, inputs)
    return [inputs.grad, *(parameter.grad for parameter in model.parameters())]


def two_graphs(model, inputs):
    (model(inputs).square().sum() + model(inputs * 2).square().sum()).backward()


def two_backward_passes(model, inputs):
    loss = model(inputs).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def gradient_penalty(model, inputs):
    (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize("work", [two_graphs, two_backward_passes, gradient_penalty])
def test_autograd_works_as_ever(work):
    plain, fitted = pair_of(perceptron)
    fit_memory(fitted, batch(), budgets_of(fitted, batch())[1])
    assert_same(gradients_after(work, fitted), gradients_after(work, plain))


def test_a_model_that_stops_short_is_still_right():
    plain, fitted = pair_of(Transformer)
    sample = {"inputs": batch().requires_grad_(), "depth": 5}
    fit_memory(fitted, sample, budgets_of(fitted, sample)[0])

    def work(model, inputs):
        model(inputs=inputs, depth=3).backward()

    assert_same(gradients_after(work, fitted), gradients_after(work, plain))


def test_stages_may_be_named():
    plain, fitted = pair_of(Skips)
    stages = ["layers.0", *fitted.layers[1:]]
    most = fit_memory(fitted, batch(), None, stages=stages).memory_plan.peak
    assert len(fit_memory(fitted, batch(), most // 2, stages=stages).memory_plan.chain.ftime) == 6
    assert_same(train(fitted), train(plain))


def test_a_fitted_model_is_copied_and_pickled():
    plain, fitted = tightly_fitted(Transformer)
    assert inspect.signature(fitted.forward) == inspect.signature(plain.forward)
    wanted = train(plain)
    for twin in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert_same(train(twin), wanted)
        assert twin.memory_plan.overhead > 0
    assert all(parameter.grad is None for parameter in fitted.parameters())


def test_a_stage_may_be_frozen_before_the_backward_pass():
    def work(model, inputs):
        loss = model(inputs).sum()
        model[0].requires_grad_(False)
        loss.backward()

    assert_same(*(gradients_after(work, model) for model in tightly_fitted(perceptron)))


def test_an_input_that_has_been_overwritten_is_named():
    (_, fitted), inputs = tightly_fitted(perceptron), batch()
    loss = fitted(inputs).sum()
    inputs.zero_()
    with pytest.raises(shoestring.Error, match=r"'0' \(Linear\).* an input was changed in place"):
        loss.backward()


def test_bad_input_is_refused_and_changes_nothing():
    model = perceptron()
    for cause, call in [
        ("the least that works", lambda: fit_memory(model, batch(), "1kB")),
        ("not a size", lambda: fit_memory(model, batch(), "plenty")),
        ("not a module inside", lambda: fit_memory(model, batch(), None, stages=["nine"])),
        ("none of its stages", lambda: fit_memory(model, batch(), None, stages=[])),
        ("stages=", lambda: fit_memory(nn.Linear(64, 4), batch(), None)),
        ("torch.nn.Module", lambda: fit_memory(len, batch(), None)),
        ("lazy", lambda: fit_memory(nn.Sequential(nn.LazyLinear(3)), batch(), None)),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    with pytest.raises(RuntimeError, match="shapes"):
        fit_memory(model, torch.ones(4, 5), None)
    assert all("forward" not in vars(module) for module in model.modules())
    assert_same(model.state_dict()["1.num_batches_tracked"], torch.tensor(0))


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    with pytest.raises(shoestring.Unsupported, match="too old"):
        fit_memory(nn.Sequential(nn.Linear(2, 2)), torch.ones(2), "1MB")
