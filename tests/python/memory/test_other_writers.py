"""What another thread or a signal handler writes is kept, while the model's writes happen once."""

import queue
import random
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import shoestring
from shoestring.torch import fit_memory
from test_fit_memory import assert_same, batch, train
from test_stage_state import Scaled, twins
from test_untidy_models import Stack

BEATS = 0
HAS_STOPPED = False


class Trainer:
    restarts = 0

    def __init__(self):
        self.calls, self.beats, self.should_stop, self.rows = 0, 0, False, 1
        self.log, self.by_beat, self.totals = [], {}, {"calls": 0, "beats": 0}
        self.histogram, self.options = np.zeros(3), types.SimpleNamespace(beats=0)
        self.total, self.latest = torch.zeros(()), torch.zeros(())


class Interrupted(Scaled):
    """Counts in the trainer, and lets `interrupt` run in the middle of each forward pass."""

    def __init__(self, trainer, interrupt):
        super().__init__()
        self.trainer, self.interrupt, self.beats = trainer, interrupt, 0

    def forward(self, hidden):
        self.trainer.calls += 1
        self.trainer.totals["calls"] += 1
        self.interrupt()
        self.was_stopping = self.trainer.should_stop or HAS_STOPPED
        hidden = torch.log(hidden.exp().log().exp())  # which is not the trainer's `log`
        return super().forward(hidden / (self.trainer.calls + self.trainer.totals["calls"]))


def make_model(interrupt=lambda: None):
    trainer = Trainer()
    return Stack(
        lambda: Interrupted(trainer, interrupt),
        lambda model, inputs: model.layers(inputs.repeat(trainer.rows, 1)),
    )


def beat(stage):
    global BEATS
    BEATS += 1
    Trainer.restarts += 1
    stage.beats += 1
    trainer = stage.trainer
    trainer.beats += 1
    trainer.log.append(trainer.beats)
    trainer.by_beat[trainer.beats] = True
    trainer.totals["beats"] += 1
    trainer.histogram[1] += 1
    trainer.options.beats += 1
    trainer.total += 1
    trainer.latest = torch.tensor(float(trainer.beats))


def beats_in(stage):
    trainer = stage.trainer
    counts = [BEATS, Trainer.restarts, stage.beats, trainer.beats, trainer.totals["beats"]]
    counts += [len(trainer.log), len(trainer.by_beat), trainer.histogram[1], trainer.options.beats]
    return {*counts, int(trainer.total), int(trainer.latest)}


def stop(stage):
    global HAS_STOPPED
    HAS_STOPPED = stage.trainer.should_stop = True


@pytest.fixture(autouse=True)
def _reset_counters(monkeypatch):
    monkeypatch.setitem(globals(), "BEATS", 0)
    monkeypatch.setitem(globals(), "HAS_STOPPED", False)
    monkeypatch.setattr(Trainer, "restarts", 0)


class Interrupter:
    """Has another run once for each call. Its lock keeps `fit_memory` from winding it back."""

    def __init__(self):
        self.lock, self.requests, self.sent, self.kind = threading.Lock(), queue.Queue(), 0, None

    def __call__(self):
        if self.kind == "signal":
            signal.raise_signal(signal.SIGTERM)
        elif self.kind == "thread":
            self.requests.put(True)
            self.requests.join()
        self.sent += self.kind is not None


@contextmanager
def interrupting(interrupter, kind, write, stage):
    def serve():
        while interrupter.requests.get():
            write(stage)
            interrupter.requests.task_done()

    thread = threading.Thread(target=serve)
    if kind == "thread":
        thread.start()
    earlier = signal.signal(signal.SIGTERM, handler := lambda *_: write(stage))
    interrupter.kind = kind
    try:
        yield
    finally:
        interrupter.kind = None
        assert signal.signal(signal.SIGTERM, earlier) is handler
        if kind == "thread":
            interrupter.requests.put(False)
            thread.join()


def interrupted_twins():
    interrupter = Interrupter()
    plain, fitted = twins(lambda: make_model(interrupter))
    return plain, fitted, interrupter


def gradients_of(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("kind", ["thread", "signal"])
@pytest.mark.parametrize("write", [beat, stop])
@pytest.mark.parametrize("phase", ["recomputing", "training", "measuring", "restarting"])
def test_the_writes_of_others_are_kept(phase, write, kind):
    plain, fitted, interrupter = interrupted_twins()
    inputs, stage = batch(), fitted.layers[1]
    if phase == "restarting":
        fit_memory(fitted, inputs[:100], int(1.3 * fitted.memory_plan.peak))
        plain.layers[0].trainer.rows = stage.trainer.rows = 4
        inputs = inputs[:100]
    plain(inputs).sum().backward()
    loss = fitted(inputs).sum() if phase == "recomputing" else None
    plan = fitted.memory_plan
    with interrupting(interrupter, kind, write, stage):
        if phase == "measuring":
            fit_memory(fitted, inputs, plan.peak + 1000)
        (fitted(inputs).sum() if loss is None else loss).backward()
    assert (fitted.memory_plan is not plan) == (phase in ("measuring", "restarting"))
    assert interrupter.sent > 0
    if write is beat:
        assert beats_in(stage) == {interrupter.sent}
    else:
        assert (stage.trainer.should_stop, HAS_STOPPED) == (True, True)
    assert stage.trainer.calls == stage.trainer.totals["calls"] == 5
    assert_same(gradients_of(fitted), gradients_of(plain))


def test_a_thread_that_runs_freely_loses_nothing():
    plain, fitted, _ = interrupted_twins()
    stage, done, counts = fitted.layers[1], threading.Event(), queue.Queue()

    def work():
        count = 0
        while not done.wait(1e-4):
            beat(stage)
            count += 1
        counts.put(count)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        fit_memory(fitted, batch(), fitted.memory_plan.peak + 1000)
        found = train(fitted)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert beats_in(stage) == {counts.get()}
    assert_same(found, train(plain))


def test_a_thread_that_has_only_just_been_started_loses_nothing():
    """`start` may return before the thread has a frame of its `run`."""
    signals = queue.Queue()

    def interrupt():
        if not signals.empty():
            may_run, has_beaten = signals.get()
            may_run.set()
            has_beaten.wait()

    class Late(threading.Event):
        def set(self):
            super().set()
            may_run.wait()

    def work():
        beat(stage)
        has_beaten.set()
        may_end.wait()

    _, fitted = twins(lambda: make_model(interrupt))
    stage, thread = fitted.layers[1], threading.Thread(target=work)
    may_run, has_beaten, may_end = (threading.Event() for _ in range(3))
    thread._started = Late()
    thread.start()
    signals.put((may_run, has_beaten))
    try:
        fit_memory(fitted, batch(), "1GB")
    finally:
        may_run.set()
        may_end.set()
        thread.join()
    assert beats_in(stage) == {1}


def test_a_thread_does_not_draw_the_same_numbers_twice():
    _, fitted, interrupter = interrupted_twins()
    drawn = queue.Queue()
    with interrupting(
        interrupter, "thread", lambda _: drawn.put((random.random(), np.random.rand())), None
    ):
        fit_memory(fitted, batch(), fitted.memory_plan.peak + 1000)
        fitted(batch()).sum().backward()
    assert len({number for pair in drawn.queue for number in pair}) == 2 * interrupter.sent


@pytest.mark.parametrize("length", [0, 5000])
@pytest.mark.parametrize("phase", ["recomputing", "measuring"])
def test_a_task_that_no_stack_shows_keeps_its_flag_and_its_list(phase, length):
    tasks = queue.Queue()

    def interrupt():
        if not tasks.empty():
            tasks.get()().result()

    def task():
        trainer.should_stop = True
        trainer.log.append(1)

    _, fitted = twins(lambda: make_model(interrupt))
    trainer = fitted.layers[0].trainer
    trainer.log += [0] * length
    fitted(batch()).sum().backward()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        loss = fitted(batch()).sum()
        tasks.put(lambda: pool.submit(task))
        loss.backward() if phase == "recomputing" else fit_memory(fitted, batch(), None)
    assert (trainer.should_stop, trainer.log[length:], trainer.calls) == (True, [1], 10)


class Reporter(threading.Thread):
    """Reads the model's `calls`, and counts `calls` of its own."""

    def __init__(self, trainer, requests):
        super().__init__()
        self.trainer, self.requests, self.calls, self.lines = trainer, requests, 0, []

    def run(self):
        while self.requests.get():
            self.calls += 1
            self.lines.append(f"{self.trainer.calls} calls")
            self.requests.task_done()


def test_a_thread_may_read_what_the_model_writes():
    plain, fitted, interrupter = interrupted_twins()
    fitted.reporter = Reporter(fitted.layers[0].trainer, interrupter.requests)
    fitted.reporter.start()
    interrupter.kind = "thread"
    try:
        fit_memory(fitted, batch(), fitted.memory_plan.peak + 1000)
        found = train(fitted)
    finally:
        interrupter.kind = None
        interrupter.requests.put(False)
        fitted.reporter.join()
    assert fitted.reporter.calls == len(fitted.reporter.lines) == interrupter.sent
    assert_same(found, train(plain))


def count_too(stage):
    stage.trainer.calls += 100


@pytest.mark.parametrize("phase", ["recomputing", "measuring"])
def test_a_counter_that_the_model_and_a_thread_both_write_is_named(phase):
    _, fitted, interrupter = interrupted_twins()
    loss = fitted(batch()).sum()
    with (
        interrupting(interrupter, "thread", count_too, fitted.layers[1]),
        pytest.raises(shoestring.Error, match=r"another thread.*'calls'.*queue\.Queue"),
    ):
        loss.backward() if phase == "recomputing" else fit_memory(fitted, batch(), None)
    assert all(gradient is None for gradient in gradients_of(fitted))


def test_a_signal_handler_may_write_to_the_models_own_counter():
    _, fitted, interrupter = interrupted_twins()
    loss = fitted(batch()).sum()
    with interrupting(interrupter, "signal", count_too, fitted.layers[1]):
        loss.backward()
    assert fitted.layers[1].trainer.calls == 5 + 100 * interrupter.sent


def test_a_thread_that_only_waits_is_no_conflict():
    plain, fitted, _ = interrupted_twins()
    loss = fitted(batch()).sum()
    plain(batch()).sum().backward()
    with interrupting(idle := Interrupter(), "thread", count_too, fitted.layers[1]):
        while not idle.requests.not_empty._waiters:
            pass
        loss.backward()
    assert_same(gradients_of(fitted), gradients_of(plain))


def test_an_exception_of_a_signal_handler_comes_out_of_the_backward_pass():
    def give_up(_):
        raise TimeoutError

    _, fitted, interrupter = interrupted_twins()
    loss = fitted(batch()).sum()
    with interrupting(interrupter, "signal", give_up, None), pytest.raises(TimeoutError):
        loss.backward()
    assert fitted.layers[0].trainer.calls == 5
    assert torch.is_grad_enabled()
