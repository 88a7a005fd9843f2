"""Recomputing and measuring neither depend on state that has moved on, nor move it."""

import collections
import copy
import ctypes
import dataclasses
import gc
import itertools
import os
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shoestring
from peak import peak_of
from shoestring.torch import fit_memory
from shoestring.torch._memory.measuring.measurer import Measurer
from shoestring.torch._memory.recomputing import step
from test_fit_memory import assert_same, batch, budgets_of, gradients_after, train
from test_untidy_models import Stack

TICKS = 0


class Scaled(nn.Module):
    """`factor` is given the state and the hidden values."""

    def __init__(self, state=None, factor=lambda *_: 1):
        super().__init__()
        self.first, self.second = nn.Linear(64, 256), nn.Linear(256, 64)
        self.state, self.factor = state, factor

    def forward(self, hidden):
        wide = self.first(hidden)
        return hidden + self.second((wide * self.factor(self.state, wide)).tanh().sin())


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


def twins(make, sample=None):
    """Gives a plain model and one at its least budget, which share no state."""
    sample, models = batch() if sample is None else sample, []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    fit_memory(models[1], sample, budgets_of(models[1], sample)[0])
    assert models[1].memory_plan.overhead > 0
    return models


def tick(clock, _):
    clock.ticks = getattr(clock, "ticks", 0) + 1
    return 1 / clock.ticks


def append(history, _):
    history.append(history[-1] * 0.9)
    return history[0] + history[-1]


def count(counts, _):
    counts["calls"] += 1
    return 1 / float(counts["calls"])


def decay(arrays, _):
    arrays[0][:1] *= 0.9
    return float(arrays[0][0])


def closure():
    ticks = 0

    def advance():
        nonlocal ticks
        ticks += 1
        return 1 / ticks

    return advance


STATES = {
    "torch": (lambda: torch.Generator().manual_seed(3), lambda g, h: torch.rand(256, generator=g)),
    "random": (lambda: random.Random(3), lambda own, _: own.random()),
    "numpy": (lambda: np.random.default_rng(3), lambda own, _: own.random()),
    "legacy numpy": (lambda: np.random.RandomState(3).rand, lambda draw, _: draw()),
    "list": (lambda: [1.0], append),
    "deque": (lambda: collections.deque([1.0], 2), append),
    "counter": (collections.Counter, count),
    "tensor in a dict": (lambda: {"calls": torch.zeros(())}, count),
    "array in a tuple": (lambda: (np.ones(4),), decay),
    "large tensor in a list": (lambda: [torch.ones(20_000)], decay),
    "slots": (Clock, tick),
    "namespace": (lambda: types.SimpleNamespace(ticks=0), tick),
    "thread's own": (lambda: [own := threading.local(), tick(own, 0)][0], tick),
    "closure": (closure, lambda advance, _: advance()),
}


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("is_shared", [False, True])
def test_state_of_a_stages_own_is_replayed_and_left_alone(kind, is_shared):
    make, factor = STATES[kind]

    def model():
        shared = make()
        return Stack(lambda: Scaled(shared if is_shared else make(), factor))

    plain, fitted = twins(model)
    assert fitted.memory_plan.peak < 0.6 * fit_memory(model(), batch(), None).memory_plan.peak
    assert_same(train(fitted), train(plain))


def test_globals_and_class_attributes_are_replayed_and_left_alone(monkeypatch):
    class Counted(Scaled):
        calls = 0

        def forward(self, hidden):
            global TICKS
            TICKS += 1
            Counted.calls += 2
            return super().forward(hidden / (TICKS + Counted.calls))

    monkeypatch.setitem(globals(), "TICKS", 0)
    plain, fitted = twins(lambda: Stack(Counted))
    found = train(fitted), TICKS, Counted.calls
    globals()["TICKS"] = Counted.calls = 0
    assert_same(found, (train(plain), 10, 20))


def test_switches_may_change_before_the_backward_pass():
    def make():
        layer = nn.TransformerEncoderLayer(64, 2, 256, dropout=0)
        return nn.Sequential(Scaled(["first"], lambda names, _: len(names[0])), layer)

    def work(model, inputs):
        hooks = [s[0].first.register_forward_hook(lambda *io: io[2] / 2) for s in model.layers]
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(inputs).square().sum()
        for stage, hook in zip(model.layers, hooks, strict=True):
            hook.remove()
            stage[0].state[0] = "the second"
            stage[0].second.register_forward_pre_hook(lambda _, inputs: inputs[0] * 3)
            stage[0].first.bias.data = torch.ones(256)
        loss.backward()

    torch.manual_seed(0)
    plain = Stack(make)
    fitted = copy.deepcopy(plain)
    with sdpa_kernel(SDPBackend.MATH):
        fit_memory(fitted, batch(), int(1.2 * budgets_of(fitted, batch())[0]))
    assert_same(gradients_after(work, fitted), gradients_after(work, plain))


def test_each_hook_counts_once_and_what_it_collects_may_enter_the_loss():
    def make():
        features, counts = [], collections.Counter()

        def around(model, inputs):
            result = model.layers(inputs) + sum(f.square().mean() for f in features)
            features.clear()
            return result

        model = Stack(Scaled, around)
        model.read = counts.copy
        for stage in model.layers:
            stage.first.register_forward_pre_hook(lambda *_: counts.update(["before"]))
            stage.second.register_forward_hook(lambda *io: features.append(io[2]))
            stage.second.register_full_backward_hook(lambda *_: counts.update(["backward"]))
        return model

    plain, fitted = twins(make)
    assert fitted.read() == {}
    assert_same(train(fitted), train(plain))
    assert fitted.read() == plain.read() == {"before": 10, "backward": 10}


def test_a_hook_that_only_looks_on_is_not_run_again(capsys):
    _, fitted = twins(lambda: Stack(Scaled))
    for stage in fitted.layers:
        stage.first.register_forward_hook(lambda *io: print("mean", io[2].detach().mean()))
    fitted(batch()).sum().backward()
    assert capsys.readouterr().out.count("mean") == 5


@pytest.mark.parametrize(
    "hook",
    [
        lambda state, output: state.append(output.detach().std()),
        lambda state, output: state.append(state[0] + 0 * torch.rand(())),
        lambda state, output: output.mul_(2).requires_grad and None,
    ],
)
def test_a_hook_that_has_a_part_in_the_result_is_run_again(hook):
    def make():
        stage = Scaled([1], lambda state, wide: state[-1] * torch.rand_like(wide))
        stage.first.register_forward_hook(lambda *io: hook(stage.state, io[2]))
        return stage

    plain, fitted = twins(lambda: Stack(make))
    assert fitted.memory_plan.peak < 0.6 * fit_memory(Stack(make), batch(), None).memory_plan.peak
    assert_same(train(fitted), train(plain))


def test_a_stage_may_fill_a_tensor_after_it_has_saved_it():
    plain, fitted = twins(lambda: Stack(lambda: nn.Sequential(Scaled(), nn.RReLU())))
    assert_same(train(fitted), train(plain))


@pytest.mark.parametrize("filled", [0, 100])
def test_a_stage_may_save_uninitialised_memory(filled):
    garbage = queue.Queue()  # Out of reach, as the allocator's leftovers are.
    garbage.put(0)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden):
            workspace = torch.empty(1000)
            ctypes.memset(workspace.data_ptr(), garbage.queue[0], workspace.nbytes)
            workspace[:filled] = 1
            context.save_for_backward(hidden, workspace)
            return hidden.square()

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

    models = twins(lambda: Stack(lambda: Scaled(None, lambda _, wide: Square.apply(wide))))
    losses = [model(batch()).sum() for model in models]
    garbage.queue[0] = 1
    sum(losses).backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in models))


def test_a_saved_activation_may_be_written_to_through_data():
    def around(model, hidden):
        for number, stage in enumerate(model.layers):
            hidden = stage(hidden)
            if number == 1:
                hidden.data.clamp_(-0.5, 0.5)
        return hidden

    class Squashed(Scaled):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    plain, fitted = twins(lambda: Stack(Squashed, around))
    assert_same(train(fitted), train(plain))


class Sharing(Scaled):
    def forward(self, hidden, shared):
        shared["total"] = shared.get("total", 0) + hidden.square().mean()
        shared.setdefault("keys", []).append(wide := self.first(hidden).tanh())
        return hidden + self.second((wide * shared["keys"][0]).sin().tanh()) / len(shared["keys"])


def sharing(kind):
    def around(model, hidden):
        shared = kind()
        for stage in model.layers:
            hidden = stage(hidden, shared)
        return hidden.square().mean() + shared["total"]

    return Stack(Sharing, around)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_gradients_flow_through_a_dict_that_stages_share(kind):
    plain, fitted = twins(lambda: sharing(kind))
    assert_same(train(fitted), train(plain))
    inputs = batch()
    assert peak_of(lambda: fitted(inputs).backward()) <= fitted.memory_plan.peak


def test_a_graph_that_is_never_used_is_freed():
    made = []

    def shared():
        made.append(weakref.ref(own := collections.UserDict()))
        return own

    _, fitted = twins(lambda: sharing(shared))
    gc.disable()
    try:
        fitted(batch())
        assert made[-1]() is None
    finally:
        gc.enable()


SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 128, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("name", "settings", "asked"),
    [
        ("llama", {}, {"use_cache": True, "output_hidden_states": True}),
        ("mixtral", {"num_local_experts": 4}, {"output_router_logits": True}),
        (
            "gemma4_text",
            {
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "vocab_size_per_layer_input": 32,
                "hidden_size_per_layer_input": 4,
                "global_head_dim": 8,
            },
            {},
        ),
    ],
)
def test_hugging_face_layers_may_pass_tensors_on_the_side(name, settings, asked):
    config = transformers.AutoConfig.for_model(name, **SIZES, **HEADS, **settings)
    words = torch.arange(128).view(2, 64) % 29
    sample = {"input_ids": words, "labels": words, **asked}
    models = twins(lambda: transformers.AutoModelForCausalLM.from_config(config).train(), sample)
    for model in models:
        model(**sample).loss.backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in models))


def from_the_environment(*_):
    return float(os.environ["FACTOR"])


@pytest.mark.parametrize("is_deferred", [False, True])
def test_a_change_that_cannot_be_seen_is_named_and_leaves_no_gradient(is_deferred, monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    monkeypatch.setattr(step, "_can_defer", lambda _: is_deferred)
    plain, fitted = twins(lambda: Stack(lambda: Scaled(None, from_the_environment)))
    loss = fitted(batch()).sum()
    monkeypatch.setenv("FACTOR", "1.001")
    with pytest.raises(shoestring.Error, match=r"'layers\.\d' \(Scaled\) gave other values.*were"):
        loss.backward()
    assert all(weight.grad is None for weight in fitted.parameters())
    assert_same(train(fitted), train(plain))


def test_one_weight_that_is_written_through_data_is_found():
    _, fitted = twins(lambda: Stack(Scaled))
    train(fitted)
    loss = fitted(batch()).sum()
    fitted.layers[1].first.weight.data[7, 3] += 0.1
    with pytest.raises(shoestring.Error, match=r"'layers\.1'.*zero them"):
        loss.backward()


def test_a_stage_that_never_repeats_is_not_recomputed(capsys):
    def make():
        model = Stack(Scaled)
        model.layers[2].factor = lambda *_: print(own := random.SystemRandom().random()) or own
        return model

    _, fitted = twins(make)
    inputs = batch()
    capsys.readouterr()
    fitted(inputs).sum().backward()
    assert len(capsys.readouterr().out.split()) == 1
    assert peak_of(lambda: fitted(inputs).sum().backward()) <= fitted.memory_plan.peak
    with pytest.raises(shoestring.BudgetTooSmall, match=r"'layers\.2'.*never recomputed"):
        fit_memory(fitted, inputs, 1)


def test_an_iterator_that_sets_the_values_is_refused():
    model = Stack(lambda: Scaled(itertools.count(1), lambda steps, _: next(steps)))
    with pytest.raises(shoestring.Unsupported, match=r"iterator \(count\)"):
        fit_memory(model, batch(), None)


@pytest.mark.parametrize("autocasts", [False, True])
def test_rounding_that_differs_between_runs_raises_no_alarm(autocasts):
    def jitter(_, hidden):
        return 1 + 2e-7 * torch.from_numpy(np.random.default_rng().random(hidden.shape, "float32"))

    with torch.autocast("cpu", torch.bfloat16, autocasts):
        plain, fitted = twins(lambda: Stack(lambda: Scaled(None, jitter)))
        most = fit_memory(copy.deepcopy(plain), batch(), None).memory_plan.peak
        losses = [model(batch()).square().mean() for model in (plain, fitted)]
    assert fitted.memory_plan.peak < 0.6 * most
    sum(losses).backward()
    gradients = ([weight.grad for weight in model.parameters()] for model in (plain, fitted))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-3 if autocasts else 1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_values_that_are_not_finite_raise_no_alarm(value):
    models, inputs = twins(lambda: Stack(Scaled)), batch()
    inputs[::3] = value
    for model in models:
        model(inputs).sum().backward()
    gradients = ([weight.grad for weight in model.parameters()] for model in models)
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


class Averaging(Scaled):
    """Its codes are large, and are written to before and after they are saved for backward."""

    def __init__(self, write):
        super().__init__()
        self.codes, self.write = nn.Parameter(torch.randn(300, 64) / 8), write

    def forward(self, hidden):
        self.write(self.codes, hidden.detach().mean(0))
        result = super().forward(hidden) @ self.codes.T @ self.codes / 8
        self.write(self.codes, hidden.detach().std(0))
        return result


@pytest.mark.parametrize(
    "write",
    [
        lambda codes, mean: codes.data.lerp_(mean, 0.01),
        lambda codes, mean: torch.add(codes.data, mean, alpha=0.01, out=codes.data),
        lambda codes, mean: torch._foreach_mul_([codes.data[:9]], 0.9),
        lambda codes, mean: np.multiply(array := codes.detach().numpy(), 0.9, out=array),
        lambda codes, mean: setattr(codes, "data", codes.data.lerp(mean, 0.01)),
    ],
)
def test_a_large_weight_is_written_to_once(write):
    def make():
        model = Stack(lambda: Averaging(write), lambda own, x: own.head(own.layers(x)))
        model.head = Averaging(write)
        return model

    plain, fitted = twins(make)
    assert_same(fitted.state_dict(), plain.state_dict())
    assert_same(train(fitted), train(plain))


def test_a_write_that_the_sample_did_not_make_is_made_once():
    class Resetting(Scaled):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, hidden):
            self.calls += 1
            result = super().forward(hidden)
            if self.calls == 2:
                self.first.bias.data[:9] += 1
            return result

    plain, fitted = twins(lambda: Stack(Resetting))
    fit_memory(fitted, batch(), fitted.memory_plan.peak + 50_000)
    assert_same(train(fitted), train(plain))


def test_measuring_undoes_a_write_in_the_backward_pass():
    model = Stack(Scaled)
    table = model.table = nn.Parameter(torch.ones(200, 100), requires_grad=False)
    model.layers[2].register_full_backward_hook(lambda *_: table.data.add_(1).grad)
    fit_memory(model, batch(), None)
    assert table.eq(1).all()


def test_measuring_copies_no_weight_that_stays_as_it_is():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    sample = (torch.ones(2, 512),), {}

    def watch():
        Measurer(model, model.forward, sample, torch.device("cpu"), list(model), {}, None)

    assert peak_of(watch) < model[0].weight.nbytes


def test_measuring_that_fails_leaves_everything_as_it_was():
    gain, seen = torch.ones(256, requires_grad=True), {"calls": []}

    def around(model, inputs):
        seen["calls"].append(model.layers(inputs))
        model.register_buffer("late", torch.ones(1))
        return seen["calls"][-1]

    model = Stack(lambda: Scaled(None, lambda *_: gain), around)
    with pytest.raises(shoestring.BudgetTooSmall):
        fit_memory(model, batch(), 1)
    assert (gain.grad, seen, list(model.buffers())) == (None, {"calls": []}, [])
