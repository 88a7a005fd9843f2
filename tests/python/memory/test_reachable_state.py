"""A model may refer to data, to its parent, and to objects that are known by their identity."""

import functools
import gc
import queue
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from peak import peak_of
from shoestring.torch import fit_memory
from shoestring.torch._memory.measuring.measurer import Measurer
from shoestring.torch._memory.state import objects
from test_fit_memory import assert_same, batch, train
from test_stage_state import Scaled, count, twins
from test_untidy_models import Stack


class Options:
    def __init__(self, **values):
        vars(self).update(values)


def recomputing_twins(make):
    """As `twins`, where no stage has been given up on."""
    plain, fitted = twins(make)
    assert fitted.memory_plan.peak < 0.6 * fit_memory(make(), batch(), None).memory_plan.peak
    return plain, fitted


def test_a_data_set_is_not_copied_or_searched_in_each_step(monkeypatch):
    _, fitted = twins(lambda: Stack(Scaled))
    data = Options(rows=[[row] for row in range(5000)], words=dict.fromkeys(range(5000)))
    for stage in fitted.layers:
        stage.state = data
    train(fitted)
    lengths, entries_of = [], objects.entries_of
    monkeypatch.setattr(
        objects, "entries_of", lambda own, *rest: lengths.append(len(own)) or entries_of(own, *rest)
    )
    train(fitted)
    assert max(lengths) < 100
    assert len(lengths) < 500


def test_a_data_set_that_the_model_has_dropped_is_freed():
    _, fitted = twins(lambda: Stack(Scaled))
    fitted.data = np.zeros(20_000)
    data = weakref.ref(fitted.data)
    train(fitted)
    fitted.data = None
    train(fitted)
    assert data() is None


def tally(counts, _):
    counts[7] += 1
    return 1 / counts[7]


@pytest.mark.parametrize("make", [lambda: [0] * 5000, lambda: np.zeros(20_000)])
def test_a_large_table_that_a_stage_counts_in_is_state(make):
    plain, fitted = recomputing_twins(lambda: Stack(lambda: Scaled(make(), tally)))
    assert_same(train(fitted), train(plain))
    assert [stage.state[7] for stage in fitted.layers] == [2] * 5


def test_a_long_history_that_is_seldom_added_to_is_added_to_once():
    def log(state, _):
        state.calls += 1
        if state.calls == 2:
            state.history.append(1)
            state.by_call[-1] = 1
        return 1

    def make():
        return Scaled(Options(calls=0, history=[0] * 5000, by_call=dict.fromkeys(range(5000))), log)

    _, fitted = twins(lambda: Stack(make))
    train(fitted)
    assert {(len(s.state.history), len(s.state.by_call)) for s in fitted.layers} == {(5001, 5001)}


def test_state_is_found_beside_more_objects_than_are_searched():
    def make():
        stage = Scaled({"calls": 0}, count)
        stage.before = [[[row] for row in range(200)] for _ in range(11)]
        vars(stage)["state"] = vars(stage).pop("state")
        return stage

    plain, fitted = recomputing_twins(lambda: Stack(make))
    assert_same(train(fitted), train(plain))


def test_an_object_is_the_same_key_when_its_stage_is_recomputed():
    @functools.cache
    def gain_of(options):
        return options.gain

    def make():
        options = Options(gain=2)
        return Scaled((options, {options: 3}), lambda own, _: gain_of(own[0]) * own[1][own[0]])

    plain, fitted = recomputing_twins(lambda: Stack(make))
    assert_same(train(fitted), train(plain))
    assert gain_of.cache_info().currsize == 15  # for the stages of three models


@pytest.mark.parametrize("refer", [lambda parent: lambda: parent, weakref.ref, weakref.proxy])
def test_a_stage_may_count_in_another_module_of_its_parent(refer):
    def count_there(state, _):
        [parent] = state
        meter = (parent if hasattr(parent, "meter") else parent()).meter
        meter.calls += 1
        return 1 / meter.calls

    def make():
        model = Stack(lambda: Scaled(None, count_there))
        model.meter = nn.Module()
        model.meter.calls = 0
        for stage in model.layers:
            stage.state = [refer(model)]
        return model

    plain, fitted = recomputing_twins(make)
    assert_same(train(fitted), train(plain))
    assert fitted.meter.calls == plain.meter.calls == 10


class Variational(Scaled):
    def forward(self, hidden):
        self.posterior = torch.distributions.Normal(super().forward(hidden), hidden.sigmoid())
        return self.posterior.rsample()


def variational():
    def around(model, inputs):
        result = model.layers(inputs).square().mean()
        return result + sum(stage.posterior.entropy().mean() for stage in model.layers)

    return Stack(Variational, around)


def test_a_distribution_that_a_stage_keeps_may_enter_the_loss():
    plain, fitted = twins(variational)
    assert_same(train(fitted), train(plain))
    inputs = batch()
    assert peak_of(lambda: fitted(inputs).backward()) <= fitted.memory_plan.peak


def test_forward_passes_with_no_backward_pass_do_not_hold_one_another():
    _, fitted = twins(variational)
    fitted(batch())
    first = weakref.ref(fitted.layers[0].posterior)
    fitted(batch())
    gc.collect()
    assert first() is None


def test_a_hook_that_is_added_later_may_store_what_its_stage_reads():
    models = twins(lambda: Stack(lambda: Scaled({}, lambda box, _: 1 / box.get("spread", 1))))
    for stage in (stage for model in models for stage in model.layers):
        stage.first.register_forward_hook(
            lambda *io, box=stage.state: box.update(spread=io[2].detach().std().item())
        )
    assert_same(*map(train, models))


def test_reading_collected_tensors_through_numpy_is_no_cause_to_measure(monkeypatch):
    def look(history, wide):
        history.append(wide.detach().mean())
        return 1 + sum(float(tensor.numpy()) for tensor in history)

    plain, fitted = twins(lambda: Stack(lambda: Scaled([], look)))
    fit_memory(fitted, batch(), fitted.memory_plan.peak + 50_000)
    monkeypatch.delattr(Measurer, "__init__")
    assert_same(train(fitted), train(plain))


@pytest.mark.parametrize(
    "hook_for",
    [lambda own: lambda *io: own.append(io[2]), lambda own: lambda *io, own=own: own.append(io[2])],
)
def test_features_that_a_passing_hook_collects_are_freed(hook_for):
    _, fitted = twins(lambda: Stack(Scaled))

    def explain():
        features = []
        handles = [stage.first.register_forward_hook(hook_for(features)) for stage in fitted.layers]
        score = fitted(batch()).sum()
        for handle in handles:
            handle.remove()
        torch.autograd.grad(score, features[-2])
        return weakref.ref(features[-1])

    feature = explain()
    gc.collect()
    assert feature() is None


def test_closures_that_are_gone_by_the_backward_pass_still_share_their_variables():
    def around(model, hidden):
        calls = 0

        def advance():
            nonlocal calls
            calls += 1

        model.advance = advance
        for stage in model.layers:
            stage.factor = lambda *_: advance() or 1 / calls
            hidden = stage(hidden)
            stage.factor = None
        return hidden

    plain, fitted = recomputing_twins(lambda: Stack(Scaled, around))
    assert_same(train(fitted), train(plain))


def test_the_owner_of_a_hook_that_is_left_out_keeps_what_a_signal_handler_sets():
    class Trainer:
        signals = 0

        def look(self, *_):
            pass

    def signal(pending, _):
        if not pending.empty():
            pending.get().signals += 1
        return 1

    trainer = Trainer()
    handlers = queue.Queue()  # which is out of reach, as a signal's handler is
    _, fitted = twins(lambda: Stack(lambda: Scaled(handlers, signal)))
    for stage in fitted.layers:
        stage.first.register_forward_hook(trainer.look)
    loss = fitted(batch()).sum()
    handlers.put(trainer)
    loss.backward()
    assert trainer.signals == 1
