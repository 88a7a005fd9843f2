"""The real Trainer, on real gloo ranks."""

import shutil
from unittest import mock

import pytest
import torch
import transformers
from accelerate import DistributedType, ParallelismConfig, PartialState

import shoestring
from language import (
    bytes_written,
    fingerprint_of,
    join_as_launched,
    language_model,
    texts,
    trainer_for,
)
from ranks import error, flat, run
from shoestring.transformers import Publish, attach

SAVES = {"save_strategy": "steps", "save_steps": 5}


def model_for(way, seed=0):
    model = language_model(seed)
    if way == "lora":
        import peft

        config = peft.LoraConfig(r=32, target_modules="all-linear", fan_in_fan_out=True)
        model.enable_input_require_grads()
        return peft.get_peft_model(model, config)
    return model.bfloat16() if way == "bfloat16" else model


def train(rank, folder, way, settings, arguments, resume=None):
    join_as_launched()
    trainer = trainer_for(folder, model_for(way), **SAVES | arguments)
    attach(trainer, **settings)
    trainer.train(resume)
    return fingerprint_of(trainer.model), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("way", "settings", "arguments"),
    [
        ("plain", {"ratio": 300}, {"eval_strategy": "steps", "eval_steps": 4}),
        ("plain", {"ratio": 50}, {"gradient_accumulation_steps": 2}),
        ("bfloat16", {"ratio": 300}, {"gradient_accumulation_steps": 3}),
        ("lora", {"ratio": 120}, {"bf16": True, "gradient_checkpointing": True}),
        ("plain", {"shampoo_budget": "6MB"}, {}),
        ("plain", {"ratio": 30, "shampoo_budget": "12MB", "activation_budget": "2MB"}, {}),
    ],
)
def test_ranks_learn_one_model_and_resume_to_the_same_bits(way, settings, arguments, tmp_path):
    whole = run(2, train, tmp_path / "whole", way, settings, arguments)
    ((_, loss),) = set(whole)
    assert loss < (5.2 if way == "lora" else 4.2)  # It starts at 5.3.
    for step in (10, 15):  # between epochs, and within one
        start = str(tmp_path / "whole" / f"checkpoint-{step}")
        assert run(2, train, tmp_path / "resumed", way, settings, arguments, start) == whole


@pytest.mark.parametrize("settings", [{"ratio": 300}, {"ratio": 50}, {"shampoo_budget": "40MB"}])
def test_a_run_resumes_on_other_numbers_of_ranks(settings, tmp_path):
    (_, wanted), _ = run(2, train, tmp_path / "two", "plain", settings, {})
    for count in (1, 3):
        start = str(tmp_path / "two" / "checkpoint-15")
        results = run(count, train, tmp_path / "other", "plain", settings, {}, start)
        ((_, loss),) = set(results)
        assert loss == pytest.approx(wanted, rel=0.1)


def train_plainly(_rank, folder):
    join_as_launched()
    trainer_for(folder, **SAVES, max_steps=10).train()


def resume_badly(rank, folder):
    with pytest.raises(shoestring.Error) as refusal:
        train(rank, folder, "plain", {"ratio": 300}, {}, True)
    return str(refusal.value)


def test_a_checkpoint_may_lack_all_ranks_files_but_not_some(tmp_path):
    run(2, train_plainly, tmp_path)
    assert len(set(run(2, train, tmp_path, "plain", {"ratio": 300}, {}, True))) == 1
    shutil.rmtree(tmp_path / "checkpoint-24")
    path = tmp_path / "checkpoint-20" / "shoestring" / "rank-1.pt"
    path.write_bytes(path.read_bytes()[:1000])
    assert all(f"{path} is damaged" in said for said in run(2, resume_badly, tmp_path))
    path.unlink()
    assert all(f"{path} is missing" in said for said in run(2, resume_badly, tmp_path))


def test_files_that_an_earlier_run_has_left_do_not_bring_its_weights_back(tmp_path):
    run(2, train, tmp_path, "plain", {"ratio": 300}, {"max_steps": 10})
    run(2, train_plainly, tmp_path)
    start = str(tmp_path / "checkpoint-10")
    arguments = tmp_path / "resumed", "plain", {"ratio": 300}, {"max_steps": 12}, start
    found = run(2, train, *arguments)
    shutil.rmtree(tmp_path / "checkpoint-10" / "shoestring")
    assert found == run(2, train, *arguments)


class Crashing(transformers.TrainerCallback):
    def on_prediction_step(self, args, state, control, **_):
        if state.global_step == 10:
            raise MemoryError


def crash_in_an_evaluation(_rank, folder):
    join_as_launched()
    trainer = trainer_for(
        folder, callbacks=[Crashing()], **SAVES, eval_strategy="steps", eval_steps=5
    )
    attach(trainer, ratio=300)
    with pytest.raises(MemoryError):
        trainer.train()


def test_a_crash_in_an_evaluation_leaves_no_half_of_a_checkpoint(tmp_path):
    run(2, crash_in_an_evaluation, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-5"]


def bytes_of_the_last_steps(_rank, folder, link, resume):
    join_as_launched()
    trainer = trainer_for(folder, **SAVES, max_steps=40 if resume else 10)
    attach(trainer, link=link)
    trainer.train(resume)
    sent = [each["shoestring/bytes_sent"] for each in trainer.state.log_history]
    return sent[-1] - sent[-3] if resume else None


def test_a_resumed_run_fits_a_new_link(tmp_path):
    run(2, bytes_of_the_last_steps, tmp_path, "10Gbit", False)
    for sent in run(2, bytes_of_the_last_steps, tmp_path, "10kbit", True):
        assert sent < 20_000  # One step had 50 kB.


class Watching(transformers.TrainerCallback):
    """Has evaluations of its own, too."""

    def __init__(self, trainer):
        self.trainer, self.models, self.logs = trainer, {}, []

    def on_step_end(self, args, state, control, **_):
        control.should_evaluate |= state.global_step == 7
        if state.global_step == 13:
            self.trainer.evaluate()

    def on_evaluate(self, args, state, control, model, **_):
        self.models[state.global_step] = fingerprint_of(model)

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def pick_the_worst(_rank, folder):
    join_as_launched()
    best = {"metric_for_best_model": "loss", "greater_is_better": True}
    evaluations = {"eval_strategy": "steps", "eval_steps": 5, "load_best_model_at_end": True}
    trainer = trainer_for(folder, **SAVES, **best, **evaluations, save_total_limit=2, max_steps=20)
    attachment, watching = attach(trainer, link="100kbit"), Watching(trainer)
    trainer.add_callback(watching)
    trainer.train()
    assert type(trainer) is transformers.Trainer
    assert trainer.args.average_tokens_across_devices
    assert fingerprint_of(trainer.model) == watching.models[5]
    saved = transformers.GPT2LMHeadModel.from_pretrained(folder / "checkpoint-20")
    assert fingerprint_of(saved) == watching.models[20]
    for logs in (watching.logs, trainer.state.log_history):
        sent = [each["shoestring/bytes_sent"] for each in logs if "eval_loss" not in each]
        assert sent == sorted(sent)
        assert sent[-1] == attachment.stats().bytes_sent > 0
    return watching.models


def test_what_is_evaluated_saved_and_picked_is_the_common_model(tmp_path):
    first, second = run(2, pick_the_worst, tmp_path)
    assert first == second
    assert list(first) == [5, 7, 10, 13, 15, 20]
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint-5", "checkpoint-20"}


def count_bytes(rank, folder, ratio):
    join_as_launched()
    trainer = trainer_for(folder, max_steps=44, ddp_broadcast_buffers=True)
    trainer.model.register_buffer("mask", torch.ones(100_000))
    trainer.model.register_buffer("seen", torch.zeros(1))
    trainer.model.register_forward_hook(lambda own, _inputs, out: (own.seen.add_(rank + 1), out)[1])
    before = bytes_written()
    attach(trainer, ratio=ratio)
    trainer.train()
    assert trainer.model.seen == (
        44 if ratio == 100 else 66
    )  # the first rank's, as under DDP, or the mean
    return (bytes_written() - before) / sum(p.nbytes for p in trainer.model.parameters())


@pytest.mark.parametrize("ratio", [100, 300])
def test_nothing_but_packets_crosses_the_link(ratio, tmp_path):
    for copies in run(2, count_bytes, tmp_path, ratio):
        assert 44 / 600 < copies < 1.3 * 44 / ratio


def start_apart_twice(rank, folder, ratio):
    join_as_launched()
    trainer = trainer_for(folder, language_model(seed=rank), max_steps=6)
    attach(trainer, ratio=ratio)
    trainer.train()
    first = fingerprint_of(trainer.model)
    trainer.train()
    return first, fingerprint_of(trainer.model)


@pytest.mark.parametrize("ratio", [50, 300])
def test_ranks_may_start_apart_and_train_twice(ratio, tmp_path):
    ((first, second),) = set(run(2, start_apart_twice, tmp_path, ratio))
    assert first != second


def train_with_trl(_rank, folder):
    import datasets
    import peft
    import tokenizers
    import trl

    join_as_launched()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    rows = [{"input_ids": row["input_ids"].tolist()} for row in texts(80)]
    trainer = trl.SFTTrainer(
        language_model(),
        trl.SFTConfig(folder, max_steps=20, learning_rate=3e-3, use_cpu=True, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=32, target_modules="all-linear", fan_in_fan_out=True),
    )
    attach(trainer, ratio=120)
    trainer.train()
    first, last, _ = trainer.state.log_history
    assert last["loss"] < first["loss"]
    assert last["shoestring/bytes_sent"] > 0
    return fingerprint_of(trainer.model)


def test_trls_trainer_tunes_an_adapter(tmp_path):
    assert len(set(run(2, train_with_trl, tmp_path))) == 1


def train_shards(_rank, folder, sites, ratio, resume=None):
    """Accelerate shards only on accelerators, so it is told that the CPUs are some."""
    join_as_launched()
    state = PartialState(cpu=True)
    state.distributed_type = DistributedType.MULTI_GPU
    shards = state.num_processes // sites
    trainer = trainer_for(
        folder,
        **SAVES,
        fsdp="full_shard",
        fsdp_config={"version": 2},
        parallelism_config=ParallelismConfig(dp_replicate_size=sites, dp_shard_size=shards),
        accelerator_config={"use_configured_state": True},
    )
    attach(trainer, ratio=ratio)
    try:
        trainer.train(resume)
    except shoestring.Unsupported as refusal:
        return str(refusal), trainer.state.global_step
    return fingerprint_of(trainer.model), trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("ratio", [50, 300])
def test_fsdp2_trains_between_sites(ratio, tmp_path):
    whole = run(4, train_shards, tmp_path / "whole", 2, ratio)
    ((_, loss),) = set(whole)
    assert loss < 4.2
    start = str(tmp_path / "whole" / "checkpoint-15")
    assert run(4, train_shards, tmp_path / "resumed", 2, ratio, start) == whole
    ((_, other),) = set(run(6, train_shards, tmp_path / "other", 2, ratio, start))
    assert other == pytest.approx(loss, rel=0.1)


def test_a_model_that_is_sharded_over_all_ranks_is_refused_before_the_first_step(tmp_path):
    for said, steps in run(2, train_shards, tmp_path, 1, 300):
        assert ("dp_replicate_size" in said, steps) == (True, 0)


def train_alone(_rank, folder, settings):
    trainer = trainer_for(
        folder, max_steps=4, gradient_checkpointing="activation_budget" in settings
    )
    with mock.patch("logging.Logger.warning") as warning:
        if settings:
            attach(trainer, **settings)
        trainer.train()
    assert ("one process" in str(warning.call_args_list)) == ("ratio" in settings)
    assert "forward" not in vars(trainer.model)
    return fingerprint_of(trainer.model), getattr(trainer.model, "memory_plan", None) is not None


def test_one_process_trains_as_it_would_and_says_so(tmp_path):
    ((plain, _),) = run(1, train_alone, tmp_path, {})
    assert run(1, train_alone, tmp_path, {"ratio": 300}) == [(plain, False)]
    assert run(1, train_alone, tmp_path, {"activation_budget": "2MB"}) == [(plain, True)]


def publish(_rank, folder):
    join_as_launched()
    packets, worker = [], language_model(seed=5)
    trainer = trainer_for(folder, callbacks=[Publish(packets.append, steps=10)])
    attach(trainer, ratio=300)
    trainer.train()
    for packet in packets:
        shoestring.apply(packet, worker)
    return len(packets), error(flat(worker.parameters()), flat(trainer.model.parameters()))


def test_a_worker_ends_on_the_common_model(tmp_path):
    first, second = run(2, publish, tmp_path)
    assert (first, second[0]) == ((4, 0), 0)


def misuse(_rank, folder):
    trainer = trainer_for(folder)
    given = trainer_for(folder)
    given.optimizer = torch.optim.SGD(given.model.parameters())
    for cause, call in [
        ("expected a transformers.Trainer", lambda: attach(trainer.model, ratio=300)),
        ("either a ratio", lambda: attach(trainer)),
        ("either a ratio", lambda: attach(trainer, ratio=3, link="1Gbit")),
        ("ratio must be", lambda: attach(trainer, ratio=0)),
        ("rate in bits", lambda: attach(trainer, link="5MB")),
        ("activation_budget", lambda: attach(trainer, activation_budget="much")),
        ("given an optimizer", lambda: attach(given, shampoo_budget="1GB")),
        ("steps at least 1", lambda: Publish(print, steps=0)),
        ("ratio", lambda: Publish(print, ratio=-1)),
    ]:
        with pytest.raises(shoestring.Error, match=cause):
            call()
    deepspeed = mock.patch.object(
        trainer.accelerator.state, "distributed_type", DistributedType.DEEPSPEED
    )
    with deepspeed, pytest.raises(shoestring.Unsupported, match="DeepSpeed"):
        attach(trainer, ratio=300)
    attach(trainer, ratio=300)
    with pytest.raises(shoestring.Error, match="already"):
        attach(trainer, ratio=300)
    return "refused"


def test_bad_input_is_refused(tmp_path):
    assert run(1, misuse, tmp_path) == ["refused"]


def train_with_own_shampoo(_rank, folder, resume):
    join_as_launched()
    trainer = trainer_for(folder, max_steps=8, save_strategy="steps", save_steps=4)
    trainer.optimizer = shoestring.torch.Shampoo(trainer.model.parameters(), frequency=3)
    trainer.train(resume)
    return fingerprint_of(trainer.model)


def test_a_shampoo_with_no_attach_is_saved_whole_though_only_the_first_rank_saves(tmp_path):
    unbroken = run(2, train_with_own_shampoo, tmp_path, None)
    assert run(2, train_with_own_shampoo, tmp_path, str(tmp_path / "checkpoint-4")) == unbroken
