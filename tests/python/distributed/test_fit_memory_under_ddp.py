"""Recomputation under DDP, on real gloo ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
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


class Centred(torch.nn.Linear):
    """Takes away the mean of all ranks."""

    def forward(self, hidden):
        mean = hidden.detach().mean(0)
        dist.all_reduce(mean)
        return super().forward(hidden - mean).tanh().sin()


def train_with_collectives(rank):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(Centred(400, 400), *make_model(), Centred(400, 400), *make_model())
    fitted, sample = copy.deepcopy(plain), torch.ones(16, 400)
    curve = tradeoff(fit_memory(fitted, sample, None).memory_plan.chain)
    fit_memory(fitted, sample, curve[-1][0] * 2 if rank else (curve[0][0] + curve[-1][0]) // 2)
    for model in (plain, fitted):
        loss_of(model, rank, 0).backward()
    assert torch.equal(*(flat(p.grad for p in model.parameters()) for model in (plain, fitted)))
    return fitted.memory_plan.overhead > 0


def test_ranks_may_follow_other_plans_though_their_stages_run_collectives():
    assert run(2, train_with_collectives) == [True, False]
