"""The files that `attach` has once written for two ranks load for ever.

They are of a Linear(32, 32) after 12 steps of SGD with momentum, at 101×, and after `finish`.
"""

from pathlib import Path

import pytest
import torch

import shoestring
from ranks import run
from shoestring.torch._attached.rank_files import SavedRanks
from shoestring.torch._attached.run import Run

FOLDER = Path(__file__).parents[2] / "format" / "checkpoints" / "attached"
MODEL = "bcb96b25cd9b9719"


def load(_rank):
    model = torch.nn.Linear(32, 32)
    optimizer, training = torch.optim.SGD(model.parameters(), momentum=0.9), Run(101, None)
    model.load_state_dict(torch.load(FOLDER / "model.pt"))
    SavedRanks(FOLDER).resume(training, model, optimizer, None)
    momentum = optimizer.state[model.bias].get("momentum_buffer", torch.zeros(32))
    return shoestring.fingerprint(model.state_dict()), training.stats().steps, float(momentum.sum())


def test_each_rank_gets_the_model_and_its_own_optimizer():
    first, second = run(2, load)
    assert first == (MODEL, 12, pytest.approx(-12.18273))
    assert second == (MODEL, 12, pytest.approx(-11.31737))


def test_three_ranks_get_the_model():
    assert run(3, load) == [(MODEL, 12, 0)] * 3
