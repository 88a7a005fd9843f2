"""Recomputation under DDP and FSDP2, on real gloo ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoestring
from ranks import error, flat, loss_of, make_model, run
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


class Speller(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(2000, 32)
        layers = (torch.nn.TransformerEncoderLayer(32, 2, 256, batch_first=True) for _ in range(4))
        self.layers, self.head = torch.nn.ModuleList(layers), torch.nn.Linear(32, 2000)

    def forward(self, tokens):
        hidden = self.words(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(hidden)
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())
        return {"loss": loss, "logits": logits}


def train_a_speller(rank, way):
    def wrapped():
        model = Speller()
        if way == "ddp":
            return DistributedDataParallel(model, find_unused_parameters=True)
        policy = MixedPrecisionPolicy(torch.bfloat16 if way == "mixed" else None)
        for module in (*model.layers, model):
            fully_shard(module, mp_policy=policy)
        return model

    plain, fitted, sample = wrapped(), wrapped(), torch.arange(256).view(4, 64)
    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        fit_memory(fitted, sample, 1)
    fit_memory(fitted, sample, refusal.value.minimum * (1.05 + rank / 2))
    gradients = []
    for model in (plain, fitted):
        torch.manual_seed(rank)
        for length in (64, 40 + rank):
            (result := model(sample[:, :length] + rank))["loss"].backward()
        gradients.append(flat(getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()))
    assert result["logits"]._call.whole is None
    assert getattr(fitted, "module", fitted).memory_plan.overhead > 0 or way == "ddp"
    return error(*gradients)


@pytest.mark.parametrize(("way", "most"), [("ddp", 1e-5), ("fsdp", 1e-5), ("mixed", 0.02)])
def test_ranks_with_other_plans_and_lengths_get_the_plain_gradients_from_a_chunked_head(way, most):
    assert max(run(2, train_a_speller, way)) < most
