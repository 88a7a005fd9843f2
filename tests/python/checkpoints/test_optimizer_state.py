"""Training resumes from a checkpoint that was packed under a budget."""

import copy
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import shoestring
from folders import contents, relative_error, size, trip
from samples import normal
from shoestring import _core

pytestmark = pytest.mark.usefixtures("run")


class Run:
    """Learns a permutation of tokens, most of which are rare."""

    def __init__(self, optimizer=torch.optim.AdamW):
        torch.manual_seed(0)
        self.odds, self.goal = 1 / torch.arange(1.0, 601) ** 1.1, torch.randperm(600)
        self.model = nn.Sequential(
            nn.Embedding(600, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 600)
        )
        self.optimizer = optimizer(self.model.parameters(), 2e-3)

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = torch.multinomial(self.odds, 128, True)
            loss = nn.functional.cross_entropy(self.model(tokens), self.goal[tokens])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def save(self, folder):
        Path(folder).mkdir()
        safetensors.torch.save_file(self.model.state_dict(), f"{folder}/model.safetensors")
        torch.save(self.optimizer.state_dict(), f"{folder}/optimizer.pt")

    def resume(self, folder):
        self.model.load_state_dict(safetensors.torch.load_file(f"{folder}/model.safetensors"))
        self.optimizer.load_state_dict(torch.load(f"{folder}/optimizer.pt"))
        torch.manual_seed(1)
        return self.train(30)


@pytest.fixture
def training():
    run = Run()
    for folder in ("old", "new"):
        run.train(100)
        run.save(folder)
    return run


def states(folder, kind):
    return [state[kind] for state in torch.load(f"{folder}/optimizer.pt")["state"].values()]


@pytest.mark.parametrize(
    ("base", "budget"),
    [
        ("old", {"ratio": 20}),
        (None, {"ratio": 12}),
        ("old", {"ratio": 20, "roles": "parameter"}),
        ("old", {"snr": 15}),
        ("old", {"bits": 2, "effort": "fast"}),
    ],
)
def test_a_run_resumes(training, base, budget):
    trip("new", base=base, **budget)
    for found, wanted in zip(states("out", "exp_avg_sq"), states("new", "exp_avg_sq"), strict=True):
        factors = (found / wanted)[wanted > 0]
        assert torch.equal(found == 0, wanted == 0)
        assert 1 / 6 < factors.min() <= factors.max() < 6
    exact, lossy = training.resume("new"), training.resume("out")
    assert max(lossy) < 1.1 * max(exact)
    assert np.mean(lossy[-10:]) < 1.1 * np.mean(exact[-10:])


def test_a_floor_holds_for_the_moments_too(training):
    trip("new", base="old", snr=20)
    for kind in ("exp_avg", "exp_avg_sq"):
        for found, new, old in zip(
            *(states(each, kind) for each in ("out", "new", "old")), strict=True
        ):
            assert relative_error(found - old, new - old) <= 0.1


def test_the_state_gains_from_its_base(training):
    training.train(1)
    training.save("next")
    errors = []
    for base in ("new", None):
        trip("next", f"out-{base}", base, ratio=10)
        pairs = zip(states(f"out-{base}", "exp_avg_sq"), states("next", "exp_avg_sq"), strict=True)
        errors.append(
            sum((found.log() - wanted.log())[wanted > 0].abs().sum() for found, wanted in pairs)
        )
    assert errors[0] < errors[1] / 3
    exact = [shoestring.pack_path("next", "p.shoe", base).packet_nbytes for base in ("new", None)]
    assert exact[0] < 0.85 * exact[1]


def test_too_small_a_cap_says_what_the_second_moments_need(training):
    with pytest.raises(shoestring.BudgetTooSmall) as refused:
        trip("new", base="old", ratio=1000)
    assert not Path("p.shoe").exists()
    with pytest.raises(shoestring.BudgetTooSmall):
        trip("new", base="old", max_bytes=refused.value.minimum - 1)
    trip("new", base="old", max_bytes=refused.value.minimum)
    assert size("p.shoe") <= refused.value.minimum


@pytest.mark.parametrize("ratio", [0.9, 1.3, 2, 5])
def test_a_mild_cap_is_filled_unless_all_is_exact(training, ratio):
    trip("new", base="old", ratio=ratio)
    cap = 3 * sum(x.nbytes for x in training.model.parameters()) / ratio
    assert size("p.shoe") <= cap + 50
    assert contents("out") == contents("new") or size("p.shoe") >= 0.95 * cap


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_second_moments_of_any_dtype_stay_above_zero(dtype):
    torch.manual_seed(0)
    squares = (torch.randn(300, 1).mul(3).exp() * torch.rand(300, 200) * 1e-5).to(dtype)
    torch.save(
        {"model": {"w": torch.randn(300, 200).to(dtype)}, "optim": {"exp_avg_sq": squares}}, "in.pt"
    )
    trip("in.pt", "out.pt", bits=2)
    found = torch.load("out.pt")["optim"]["exp_avg_sq"]
    assert (found > 0)[squares > 0].all()
    assert found.isfinite().all()


def test_batches_share_a_large_cap_as_one_step_would():
    noise = normal(0, 2000, 2000)
    scales = [1] * 6 + [4] * 6 + [1 / 16] * 2
    arrays = {f"{i:02}": np.roll(noise, i) * np.float32(scale) for i, scale in enumerate(scales)}
    safetensors.numpy.save_file(arrays, "in.safetensors")
    trip("in.safetensors", "out.safetensors", bits=8, effort="fast")
    assert 0.95 * 56e6 <= size("p.shoe") <= 56e6
    found = safetensors.numpy.load_file("out.safetensors")
    errors = [np.std(found[name] - array) for name, array in arrays.items()]
    assert max(errors) < 1.5 * min(errors)


def test_state_of_an_unknown_kind_is_exact_unless_it_is_given_a_role():
    run = Run(torch.optim.Rprop)
    run.train(3)
    run.save("new")
    with pytest.raises(shoestring.BudgetTooSmall, match="unknown kind"):
        trip("new", ratio=50)
    trip("new", ratio=1.5)
    assert contents("out/optimizer.pt") == contents("new/optimizer.pt")
    trip("new", "rough", ratio=50, roles="parameter")
    assert contents("rough/optimizer.pt") != contents("new/optimizer.pt")


def test_a_policy_touches_the_state_only_if_it_names_it(training):
    trip("new", policy="fp16")
    assert contents("out/optimizer.pt") == contents("new/optimizer.pt")
    assert contents("out/model.safetensors") != contents("new/model.safetensors")
    trip("new", "halved", policy=shoestring.ByRole({"optimizer": "bf16"}, default="lossless"))
    assert 0 < relative_error(states("halved", "exp_avg")[0], states("new", "exp_avg")[0]) < 0.01


def test_a_worker_takes_the_weights_of_a_whole_checkpoint(training):
    shoestring.pack_path("new", "p.shoe", "old")
    wanted = copy.deepcopy(training.model.state_dict())
    training.model.load_state_dict(safetensors.torch.load_file("old/model.safetensors"))
    shoestring.apply(contents("p.shoe"), training.model.state_dict())
    assert shoestring.fingerprint(training.model.state_dict()) == shoestring.fingerprint(wanted)

    notes = shoestring.unpack_path("p.shoe", "out.safetensors", "old/model.safetensors").notes
    assert contents("out.safetensors") == contents("new/model.safetensors")
    assert "'optimizer.pt'" in notes[0]
    with pytest.raises(shoestring.WrongBase, match=r"optimizer\.pt"):
        shoestring.unpack_path("p.shoe", "out", "old/model.safetensors")


def test_files_find_their_twins_under_another_step(training):
    for age, step in (("old", 900), ("new", 1000)):
        Path(age, f"global_step{step}").mkdir()
        Path(age, "optimizer.pt").rename(Path(age, f"global_step{step}", "rank_0_optim_states.pt"))
    assert trip("new", base="old", ratio=20).notes == []
    assert list(contents("out")) == ["global_step1000", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "is_state"),
    [
        ("optimizer.pt/state/0/exp_avg", True),
        ("optimizer_states/0/state/7/step_size", True),
        ("state/3/anything", True),
        ("app.optim.state.layer.weight.step@0,4", True),
        ("opt_state/0/nu/dense/kernel", True),
        ("layer.weight.exp_avg_sq", True),
        ("zero_optim_states.pt/optimizer_state_dict/fp32_flat_groups/0", False),
        ("optimized_model/model.safetensors/attention.v", False),
        ("adam_optimizer/model.safetensors/weight", False),
        ("mp_rank_01/model_optim_rng.pt/layer.weight", False),
        ("mp_rank_01/model_optim_rng.pt/optimizer/scales", True),
        ("state.0.weight", False),
        ("pixel.mean", False),
    ],
)
def test_state_is_told_by_its_names(name, is_state):
    assert _core.is_optimizer_state(name) == is_state


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_resumes_with_the_same_bits_or_nearly():
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(50, (64, 1), generator=torch.manual_seed(0)) + torch.arange(16)

    def train(folder, resume=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=300,
            n_embd=64,
            n_layer=2,
            n_head=2,
            n_positions=16,
            bos_token_id=0,
            eos_token_id=0,
        )
        arguments = transformers.TrainingArguments(
            folder, max_steps=30, save_steps=10, learning_rate=1e-3, use_cpu=True, disable_tqdm=True
        )
        examples = [{"input_ids": each, "labels": each} for each in tokens]
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=examples
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer.evaluate(examples)["eval_loss"]

    loss = train("run")
    trip("run/checkpoint-20", "exact", "run/checkpoint-10")
    assert contents("exact") == contents("run/checkpoint-20")
    trip("run/checkpoint-20", "lossy", "run/checkpoint-10", ratio=20)
    assert train("resumed", "lossy") == pytest.approx(loss, rel=0.01)
    trip("run", "whole")
    assert contents("whole") == contents("run")
