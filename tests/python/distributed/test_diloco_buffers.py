"""What a model holds beside its trained parameters ends the same on all of DiLoCo's ranks."""

import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shoestring
from ranks import run, through_a_file
from shoestring.torch import DiLoCo


class Remembering(nn.Linear):
    """It has frozen parameters that it writes itself, and buffers that hold nothing at first."""

    def __init__(self):
        super().__init__(16, 16)
        self.teacher = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.still = nn.Parameter(torch.ones(300, 300), requires_grad=False)
        self.choice = nn.Parameter(torch.eye(16)[0], requires_grad=False)
        self.register_buffer("first", None)
        self.register_buffer("recent", torch.full((3,), torch.nan))
        self.register_buffer("links", torch.eye(4).to_sparse())
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, inputs):
        self.teacher.data.lerp_(inputs.mean(0), 0.1)
        self.choice.data = torch.eye(16)[inputs[0].argmax()]
        self.recent[0] = inputs.mean()
        if self.first is None:
            self.first = inputs[0].clone()
        return super().forward(inputs)


def make(kind):
    torch.manual_seed(0)
    normed = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    if kind == "quantized":
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(16, 16), nn.Linear(16, 16))
        with warnings.catch_warnings(action="ignore"):
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            return quantization.prepare_qat(model)
    if kind == "scripted":
        return torch.jit.script(normed)
    return nn.Sequential(checkpoint_wrapper(normed)) if kind == "wrapped" else Remembering()


def train(model, diloco, rank, steps):
    sgd, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
    for step in steps:
        inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(9 * step + rank))
        sgd.zero_grad()
        losses.append((model(inputs + rank) - inputs).square().mean())
        losses[-1].backward()
        sgd.step()
        diloco.step()
    return losses


def train_and_resume(rank, kind):
    first, second = make(kind), make(kind)
    dilocos = [DiLoCo(model, 3, ratio=2) for model in (first, second)]
    losses = train(first, dilocos[0], rank, range(4))
    if kind == "remembering":
        second.first = torch.zeros(16)
    second.load_state_dict(through_a_file(first.state_dict()))
    dilocos[1].load_state_dict(through_a_file(dilocos[0].state_dict()))
    losses += train(first, dilocos[0], rank, range(4, 15))
    train(second, dilocos[1], rank, range(4, 15))
    assert losses[-1] < losses[0]
    return [shoestring.fingerprint(model.state_dict()) for model in (first, second)]


@pytest.mark.parametrize("kind", ["wrapped", "scripted", "quantized", "remembering"])
def test_ranks_end_with_one_model(kind):
    first, second = run(2, train_and_resume, kind)
    assert len({*first, *second}) == 1


def clear_a_buffer(_rank):
    model = nn.Linear(16, 16)
    model.register_buffer("cache", torch.ones(3))
    diloco = DiLoCo(model, 1, ratio=2)
    model.cache = None
    diloco.step()
    return model.cache is None


def test_a_buffer_that_all_ranks_have_cleared_stays_so():
    assert run(2, clear_a_buffer) == [True, True]


def load_into_a_scripted_model(_rank):
    model = make("scripted")
    diloco = DiLoCo(model, 3)
    model.load_state_dict(make("scripted").state_dict())
    with pytest.raises(shoestring.Error, match="weights were loaded after"):
        diloco.step()
    return True


def test_loading_into_a_scripted_model_is_seen():
    assert run(1, load_into_a_scripted_model) == [True]
