"""`fit_memory` on models that keep state, or pass tensors, in less tidy ways."""

import dataclasses
import gc
import queue
import types

import numpy as np
import pytest
import torch
from torch import nn

import shoestring
from peak import peak_of
from shoestring.torch import fit_memory
from shoestring.torch._memory.measuring.allocations import measure_allocations
from test_fit_memory import assert_same, batch, budgets_of, pair_of, tightly_fitted, train


@dataclasses.dataclass(slots=True)
class Box:
    tensor: torch.Tensor


def layer():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU())


class Stack(nn.Module):
    """`around` is given the model and its input, and does the forward pass."""

    def __init__(self, make=layer, around=lambda model, inputs: model.layers(inputs)):
        super().__init__()
        self.layers, self.around = nn.Sequential(*(make() for _ in range(5))), around

    def forward(self, inputs):
        return self.around(self, inputs)


class Counting(nn.Linear):
    calls = 0

    def __init__(self):
        super().__init__(64, 64)

    def forward(self, hidden):
        self.calls += 1
        hidden = super().forward(hidden).tanh()
        self.side_loss = hidden.square().mean()
        return (hidden * self.calls * np.random.rand()).sin()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Box, lambda result: result.tensor),
        (lambda wide: types.SimpleNamespace(wide=wide), lambda result: result.wide),
        (lambda wide: (wide, wide.new_ones((), requires_grad=True)), lambda result: result[0]),
    ],
)
def test_the_budget_covers_the_backward_pass_from_any_result(wrap, unwrap):
    model = Stack(around=lambda own, x: wrap(own.layers(x).repeat(1, 16).tanh().exp()))
    inputs = batch()
    least = budgets_of(model, inputs)[0]
    fit_memory(model, inputs, least)

    def step():
        unwrap(model(inputs)).sum().backward()

    step()
    assert peak_of(step) <= least


def test_a_new_shape_is_seen_inside_a_dataclass():
    model = fit_memory(Stack(around=lambda own, box: own.layers(box.tensor)), Box(batch()), None)
    first = model.memory_plan.peak
    model(Box(batch(rows=1024)))
    assert model.memory_plan.peak > 1.5 * first


def test_attributes_and_numpy_draws_are_replayed_and_left_alone():
    def around(model, inputs):
        return model.layers(inputs) + sum(stage.side_loss for stage in model.layers)

    np.random.seed(0)
    plain, fitted = tightly_fitted(lambda: Stack(Counting, around))
    assert fitted.memory_plan.overhead > 0
    assert not hasattr(fitted.layers[0], "side_loss")
    found = train(fitted), fitted.layers[0].calls, np.random.rand()
    np.random.seed(0)
    assert_same(found, (train(plain), 2, np.random.rand()))


class Drifting(nn.Linear):
    """Writes in place to an attribute and to a frozen weight."""

    def __init__(self):
        super().__init__(64, 64)
        self.calls = torch.zeros(())
        self.average = nn.Parameter(torch.ones(64), requires_grad=False)

    def forward(self, hidden):
        self.calls += 1
        self.average.lerp_(hidden.detach().abs().mean(0), 0.1)
        return (super().forward(hidden).tanh() * (self.average + self.calls)).sin()


def test_writes_to_attributes_and_weights_are_replayed_and_left_alone():
    plain, fitted = tightly_fitted(lambda: Stack(Drifting))
    assert fitted.memory_plan.overhead > 0
    assert_same(fitted.state_dict(), plain.state_dict())
    assert_same(train(fitted), train(plain))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_large_buffer_that_changes_only_later(is_in_place):
    class Halving(Counting):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.ones(20_000))

        def forward(self, hidden):
            hidden = (super().forward(hidden) * self.queue[:64].clone()).sin()
            if self.calls == 2:
                self.queue = self.queue.mul_(0.5) if is_in_place else self.queue * 0.5
            return hidden

    def seeded(model):
        np.random.seed(0)
        return train(model)

    plain, fitted = tightly_fitted(lambda: Stack(Halving))
    if is_in_place:
        with pytest.raises(shoestring.Error, match=r"Halving.* 'queue' was changed in place"):
            seeded(fitted)
    else:
        assert_same(seeded(fitted), seeded(plain))


def test_a_weight_that_changes_before_the_backward_pass_is_named():
    _, fitted = tightly_fitted(Stack)
    loss = fitted(batch()).sum()
    with torch.no_grad():
        fitted.layers[0][0].bias.mul_(2)
    with pytest.raises(shoestring.Error, match=r"'layers.0.*bias' was changed in place"):
        loss.backward()
    assert all(weight.grad is None for weight in fitted.parameters())


def test_a_stage_may_take_a_sparse_tensor():
    class Spreading(nn.Linear):
        def forward(self, hidden, edges):
            return super().forward(torch.sparse.mm(edges, hidden)).tanh().sin()

    def around(model, hidden):
        for stage in model.layers:
            hidden = stage(hidden, edges)
        return hidden

    edges = torch.eye(512).roll(1, 0).to_sparse()
    plain, fitted = tightly_fitted(lambda: Stack(lambda: Spreading(64, 64), around))
    assert fitted.memory_plan.overhead > 0
    assert_same(train(fitted), train(plain))


def test_each_graph_has_the_weight_that_a_hook_made_for_it():
    def make():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(64, 64)), nn.GELU())

    models = tightly_fitted(lambda: Stack(make))
    for model in models:
        (model(batch(0)).sum() + model(batch(1)).sum()).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in models))


def test_the_mode_may_change_before_the_backward_pass():
    models = tightly_fitted(lambda: Stack(lambda: layer().append(nn.Dropout())))
    for model in models:
        torch.manual_seed(1)
        loss = model(batch()).sum()
        model.eval()
        loss.backward()
    assert_same(*([p.grad for p in model.parameters()] for model in models))


def test_an_embedding_with_a_greatest_norm_is_scaled_once():
    plain, fitted = pair_of(lambda: nn.Sequential(nn.Embedding(99, 64, max_norm=1), Stack()))
    words = torch.arange(512) % 99
    fit_memory(fitted, words, budgets_of(fitted, words)[0])
    assert_same(fitted.state_dict(), plain.state_dict())
    for model in (plain, fitted):
        model(words).sum().backward()
    assert_same(*([(p, p.grad) for p in model.parameters()] for model in (plain, fitted)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fitting_needs_no_gradient_mode(context):
    model = Stack()
    wanted = fit_memory(model, batch(), None).memory_plan.peak
    with context():
        assert fit_memory(model, batch(), None).memory_plan.peak == wanted


def test_older_garbage_does_not_lower_the_measure():
    garbage = []

    def work(mark):
        if gc.isenabled():  # as the collector may at any moment
            garbage.clear()
        mark(("end", 0))

    peak_of(lambda: garbage.append(torch.zeros(1000)))
    assert measure_allocations(torch.device("cpu"), work)["end", 0].level == 0
    assert gc.isenabled()


def test_what_cannot_be_measured_is_named():
    seen, switched = queue.SimpleQueue(), Stack()
    switched.layers.gradient_checkpointing = True
    hooked = Stack(Counting, lambda own, x: own.layers(x) + seen.get())
    hooked.layers[1] = nn.TransformerEncoderLayer(64, 2, 64)
    hooked.layers[1].linear1.register_forward_hook(lambda _, __, output: seen.put(output))
    for cause, model in [
        ("gradient_checkpointing_disable", switched),
        ("cannot follow", hooked),
    ]:
        with pytest.raises(shoestring.Unsupported, match=cause):
            fit_memory(model, batch(), None)
    # The backward pass that has just failed does not lower the next measure.
    assert budgets_of(Stack(), batch()) == budgets_of(Stack(), batch())
