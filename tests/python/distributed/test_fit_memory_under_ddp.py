"""Recomputation under DDP, on real gloo ranks."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ranks import flat, loss_of, make_model, run
from shoestring.recompute import tradeoff
from shoestring.torch import fit_memory


def train(rank, settings):
    plain, fitted = (make_model() for _ in range(2))
    for model in (plain, fitted):
        model[6].weight = model[0].weight
    sample = torch.ones(16, 400)
    least, _ = tradeoff(fit_memory(fitted, sample, None).memory_plan.chain)[0]
    models = [DistributedDataParallel(model, **settings) for model in (plain, fitted)]
    fit_memory(models[1], sample, least)
    for model in models:
        for step in range(3):
            loss_of(model, rank, step).backward()
    assert fitted.memory_plan.overhead > 0
    return [flat(parameter.grad for parameter in model.parameters()) for model in models]


@pytest.mark.parametrize("settings", [{}, {"find_unused_parameters": True}])
def test_gradients_are_the_same_bit_for_bit(settings):
    (plain, fitted), (_, other) = run(2, train, settings)
    assert torch.equal(plain, fitted)
    assert torch.equal(fitted, other)
