"""The real Accelerate, on real gloo ranks."""

import copy
import json
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import shoestring
import shoestring.torch
from language import bytes_written, fingerprint_of, join_as_launched, language_model, texts
from ranks import error, flat, run
from shoestring.accelerate import attach


class Loop:
    """As Accelerate's own examples write it. An epoch has ten batches."""

    def __init__(self, settings, accumulation=1, is_shampoo=False, **options):
        join_as_launched()
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=accumulation, **options
        )
        model = language_model(dropout=0)
        optimizer = (shoestring.torch.Shampoo if is_shampoo else torch.optim.AdamW)(
            model.parameters(), 1e-3
        )
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 60)
        batches = DataLoader(texts(40 * self.accelerator.num_processes), 4)
        self.model, self.optimizer, self.schedule, self.batches, self.held_out = (
            self.accelerator.prepare(model, optimizer, schedule, batches, DataLoader(texts(24), 4))
        )
        if settings:
            self.attachment = attach(self.accelerator, self.model, self.optimizer, **settings)

    def train(self, steps):
        self.model.train()
        for step in steps:
            batch = next(iter(self.accelerator.skip_first_batches(self.batches, step % 10)))
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch).loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()

    def result(self):
        self.model.eval()
        with torch.no_grad():
            losses = torch.stack([self.model(**batch).loss for batch in self.held_out])
        model = self.accelerator.unwrap_model(self.model)
        return fingerprint_of(model), float(self.accelerator.gather(losses).mean())


def train_and_save(_rank, folder, settings, options):
    loop = Loop(settings, **options)
    loop.train(range(14))
    loop.accelerator.save_state(folder)
    loop.train(range(14, 30))
    return loop.result()


def resume(_rank, folder, settings, options, steps_before=0):
    loop = Loop(settings, **options)
    loop.train(range(steps_before))
    loop.accelerator.load_state(folder)
    loop.train(range(14, 30))
    return loop.result()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"ratio": 300}, {}),
        ({"ratio": 300}, {"accumulation": 2, "mixed_precision": "bf16"}),
        ({"ratio": 50}, {"accumulation": 2}),
        ({"ratio": 50}, {"is_shampoo": True}),
    ],
)
def test_ranks_learn_one_model_and_resume_to_the_same_bits(settings, options, tmp_path):
    whole = run(2, train_and_save, tmp_path, settings, options)
    ((_, loss),) = set(whole)
    assert loss < 4.2  # It starts at 5.3.
    for steps_before in (0, 4):
        assert run(2, resume, tmp_path, settings, options, steps_before) == whole


def test_a_run_resumes_on_other_numbers_of_ranks(tmp_path):
    (_, wanted), _ = run(2, train_and_save, tmp_path, {"ratio": 300}, {})
    for count in (1, 3):
        ((_, loss),) = set(run(count, resume, tmp_path, {"ratio": 300}, {}))
        assert loss == pytest.approx(wanted, rel=0.15)


def test_a_checkpoint_from_before_shoestring_resumes(tmp_path):
    (_, wanted), _ = run(2, train_and_save, tmp_path, {}, {})
    ((_, loss),) = set(run(2, resume, tmp_path, {"ratio": 300}, {}))
    assert loss == pytest.approx(wanted, rel=0.15)


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.logs = []

    def store_init_configuration(self, values):
        pass

    def log(self, values, step=None):
        self.logs.append(json.loads(json.dumps(values)))


def log_and_export(rank, folder):
    tracker = Tracker()
    naming = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    loop = Loop({"link": "100kbit"}, log_with=tracker, project_config=naming)
    accelerator, model = loop.accelerator, loop.accelerator.unwrap_model(loop.model)
    accelerator.init_trackers("run")
    seen = []
    for join in (
        accelerator.wait_for_everyone,
        accelerator.save_state,
        accelerator.save_state,
        loop.attachment.finish,
    ):
        loop.train(range(10))
        join()
        seen.append(fingerprint_of(model))
    accelerator.log({"loss": 1.0}, step=40)
    if rank == 0:
        (logs,) = tracker.logs
        assert logs["loss"] == 1.0
        assert logs["shoestring/bytes_sent"] == loop.attachment.stats().bytes_sent > 0
        copy.deepcopy(model).eval()(**next(iter(loop.held_out)))  # which waits for nobody
    accelerator.load_state()
    assert fingerprint_of(model) == seen[2]
    return seen


def test_what_is_saved_is_the_common_model_and_the_logs_have_figures(tmp_path):
    first, second = run(2, log_and_export, tmp_path)
    assert first == second
    assert len(set(first)) == 4


def evaluate_in_other_ways(_rank):
    loop = Loop({"ratio": 300})
    model, seen = loop.accelerator.unwrap_model(loop.model), []
    for _ in range(3):
        loop.train(range(5))
        model.eval()
        for _batch in loop.held_out:
            seen.append(fingerprint_of(model))
            break
    return seen


def test_an_evaluation_that_stops_early_or_goes_around_ddp_has_the_common_model():
    first, second = run(2, evaluate_in_other_ways)
    assert first == second
    assert len(set(first)) == 3


def go_back_to_the_best(_rank):
    loop = Loop({"ratio": 300})
    model = loop.accelerator.unwrap_model(loop.model)
    best, wanted = copy.deepcopy(model), fingerprint_of(model)
    loop.train(range(10))
    model.load_state_dict(best.state_dict())
    loop.accelerator.wait_for_everyone()
    assert fingerprint_of(model) == wanted
    loop.optimizer.param_groups[0]["lr"] = 0
    loop.train(range(10))
    loop.attachment.finish()
    return error(flat(model.parameters()), flat(best.parameters()))


def test_weights_that_are_loaded_in_mid_run_are_no_step():
    assert max(run(2, go_back_to_the_best)) < 1e-5


def save_alone(rank, folder, ratio):
    loop = Loop({"ratio": ratio})
    loop.train(range(3))
    if rank == 0:
        with pytest.raises(shoestring.Error, match="only the main process has come to save_state"):
            loop.accelerator.save_state(folder / "alone")
    loop.train(range(3))
    loop.accelerator.save_state(folder / "together")
    if rank == 0:
        loop.accelerator.save_model(loop.model, folder / "model")
    return loop.result()


@pytest.mark.parametrize("ratio", [50, 300])
def test_the_main_process_cannot_save_the_state_alone(ratio, tmp_path):
    assert len(set(run(2, save_alone, tmp_path, ratio))) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"together", "model"}


def train_two_folds(_rank):
    loop, results = Loop({}), []
    for seed in (0, 1):
        model = language_model(seed)
        loop.model, loop.optimizer = loop.accelerator.prepare(
            model, torch.optim.AdamW(model.parameters())
        )
        attach(loop.accelerator, loop.model, loop.optimizer, ratio=300)
        loop.train(range(5))
        loop.accelerator.free_memory()
        results.append(fingerprint_of(model))
    return results


def test_another_model_can_be_attached_after_free_memory():
    first, second = run(2, train_two_folds)
    assert first == second


def count_bytes(_rank, ratio):
    loop = Loop({})
    before = bytes_written()
    attachment = attach(loop.accelerator, loop.model, loop.optimizer, ratio=ratio)
    loop.train(range(44))
    attachment.finish()
    return (bytes_written() - before) / sum(p.nbytes for p in loop.model.parameters())


@pytest.mark.parametrize("ratio", [100, 300])
def test_nothing_but_packets_crosses_the_link(ratio):
    for copies in run(2, count_bytes, ratio):
        assert 44 / 600 < copies < 1.3 * 44 / ratio


def misuse(_rank):
    loop = Loop({})
    accelerator, model, optimizer = loop.accelerator, loop.model, loop.optimizer
    for cause, call in [
        ("expected an accelerate.Accelerator", lambda: attach(model, model, optimizer, ratio=3)),
        ("prepare has returned", lambda: attach(accelerator, model, optimizer.optimizer, ratio=3)),
        ("prepare has returned", lambda: attach(accelerator, model.module, optimizer, ratio=300)),
        ("either a ratio", lambda: attach(accelerator, model, optimizer)),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    deepspeed = mock.patch.object(accelerator.state, "distributed_type", DistributedType.DEEPSPEED)
    with deepspeed, pytest.raises(shoestring.Unsupported, match="DeepSpeed"):
        attach(accelerator, model, optimizer, ratio=300)
    attach(accelerator, model, optimizer, ratio=300)
    with pytest.raises(shoestring.Error, match="already"):
        attach(accelerator, model, optimizer, ratio=300)
    return "refused"


def test_bad_input_is_refused():
    assert run(2, misuse) == ["refused"] * 2
