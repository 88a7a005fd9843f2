"""The budget holds, whatever it is that changes a model's sizes."""

import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoestring
from peak import peak_of
from shoestring.torch import fit_memory
from shoestring.torch._memory import fit
from shoestring.torch._memory.measuring.measurer import Measurer
from test_fit_memory import assert_same, batch, budgets_of, tightly_fitted, train
from test_untidy_models import Stack


class Varying(nn.Module):
    """`prepare` makes the blocks' input of the model's arguments."""

    def __init__(self, prepare, skipped=0):
        super().__init__()
        self.prepare, self.skipped, self.calls, self.norm = prepare, skipped, [], nn.BatchNorm1d(64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64))
            for _ in range(8)
        )

    def forward(self, inputs, option=None):
        self.calls.append(len(self.calls))
        hidden = self.prepare(self.norm(inputs), option)
        for block in self.blocks:
            if random.random() >= self.skipped:
                hidden = block(hidden)
        return hidden.square().mean()


def fitted_pair(prepare, option, share=0.9, **more):
    torch.manual_seed(0)
    plain = Varying(prepare, **more)
    fitted, sample = copy.deepcopy(plain), (batch(rows=128), option)
    least, _, most = budgets_of(fitted, sample, stages=fitted.blocks)
    budget = int(least + share * (most - least))
    return plain, fit_memory(fitted, sample, budget, stages=fitted.blocks), budget


def step(model, option, seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    model(batch(rows=128), option).backward()
    gradients = [weight.grad for weight in model.parameters()]
    return gradients, model.state_dict(), model.calls, torch.rand(1), random.random()


@pytest.fixture
def counts(monkeypatch):
    """How often a model has been run to look at its sizes, and how often measured in full."""
    found = types.SimpleNamespace(looks=0, plans=0)

    class Counted(Measurer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            found.looks += 1

        def measure(self, profiled):
            found.plans += 1
            return super().measure(profiled)

    monkeypatch.setattr(fit, "Measurer", Counted)
    return found


@pytest.mark.parametrize(
    ("times", "small", "large", "huge"),
    [
        (lambda number: number, 1, 2, 9),
        (lambda share: int(1 / share), 1.0, 0.5, 0.1),
        (len, "a", "ab", "a" * 9),
        (lambda own: own["sizes"][0], {"sizes": [1]}, {"sizes": [2]}, {"sizes": [9]}),
        (lambda own: own.times, *(types.SimpleNamespace(times=n) for n in (1, 2, 9))),
        (int, torch.tensor(1), torch.tensor(2), torch.tensor(9)),
    ],
)
def test_an_argument_that_sets_sizes_is_planned_for(times, small, large, huge):
    plain, fitted, budget = fitted_pair(lambda x, option: x.repeat(times(option), 1), small)
    for option in (small, large, small):
        assert_same(step(fitted, option), step(plain, option))
    inputs = batch(rows=128)
    assert peak_of(lambda: fitted(inputs, large).backward()) <= budget
    with pytest.raises(shoestring.BudgetTooSmall, match="this call of the model does not fit"):
        fitted(inputs, huge)
    assert len(fitted.calls) == 4


def test_a_number_that_merely_counts_is_not_planned_for(counts):
    _, fitted, _ = fitted_pair(lambda x, option: x / option[1], (0, 1.0))
    counts.looks = counts.plans = 0
    for number in range(1, 40):
        fitted(batch(rows=128), (number, 0.99**number))
    assert (counts.looks, counts.plans) == (4, 0)


def test_a_count_that_later_sets_sizes_starts_the_forward_pass_again():
    plain, fitted, budget = fitted_pair(lambda x, number: x.repeat(1 + (number > 4), 1), 0)
    for number in range(7):
        assert_same(step(fitted, number, number), step(plain, number, number))
    inputs = batch(rows=128)
    assert peak_of(lambda: fitted(inputs, 7).backward()) <= budget


def test_sizes_that_depend_on_the_data_are_seldom_measured(counts):
    plain, fitted, budget = fitted_pair(lambda x, least: x[x[:, 0] > least], torch.tensor(0.0))
    counts.plans, limits = 0, torch.linspace(0, -1, 20)
    for least in limits:
        assert_same(step(fitted, least), step(plain, least))
    assert 0 < counts.plans <= 5
    inputs = batch(rows=128)
    assert peak_of(lambda: fitted(inputs, limits[-1]).backward()) <= budget


@pytest.mark.parametrize("share", [0, 0.3])
def test_layers_may_be_skipped_at_random(share, counts):
    plain, fitted, budget = fitted_pair(lambda x, _: x, None, share)
    plain.skipped = fitted.skipped = 0.3
    counts.looks, inputs = 0, batch(rows=128)
    for seed in range(12):
        assert_same(step(fitted, None, seed), step(plain, None, seed))
    for _ in range(4):
        assert peak_of(lambda: fitted(inputs, None).backward()) <= budget
    assert counts.looks == 0


def test_a_layer_that_the_sample_skipped_is_planned_for():
    random.seed(1)
    plain, fitted, budget = fitted_pair(lambda x, _: x, None, skipped=0.5)
    assert len(fitted.memory_plan.chain.ftime) < 8
    plain.skipped = fitted.skipped = 0
    assert_same(step(fitted, None), step(plain, None))
    inputs = batch(rows=128)
    assert peak_of(lambda: fitted(inputs, None).backward()) <= budget


def test_the_callers_own_hooks_get_the_tensors_that_are_kept():
    plain, fitted, _ = fitted_pair(lambda x, _: x, None, 0.5)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.clone()], lambda box: box[0]):
        assert_same(step(fitted, None), step(plain, None))


def test_a_saved_tensor_that_is_overwritten_raises_as_in_a_plain_model():
    _, fitted, _ = fitted_pair(lambda x, _: x.exp(), None)
    fitted.prepare = lambda x, _: x.exp().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(fitted, None)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_of_the_models_own_may_enclose_a_stage(is_reentrant):
    def around(model, hidden):
        hidden = checkpoint(model.layers[2], model.layers[:2](hidden), use_reentrant=is_reentrant)
        return model.layers[3:](hidden)

    plain, fitted = tightly_fitted(lambda: Stack(around=around))
    assert_same(train(fitted), train(plain))


def test_a_fitted_model_is_exported_as_a_plain_one():
    model, inputs = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), batch()
    fit_memory(model, inputs, budgets_of(model, inputs)[0])
    assert_same(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


def test_a_forward_pass_that_cannot_start_again_is_refused():
    _, fitted, _ = fitted_pair(lambda x, _: x, None)
    table = torch.zeros(20_000)
    fitted.prepare = lambda x, _: x.repeat(2, 1) * table.add_(1)[0]
    with pytest.raises(shoestring.Unsupported, match="has changed a tensor in place"):
        step(fitted, None)
    assert (fitted.calls, fitted.norm.num_batches_tracked) == ([], 0)
