"""Chunked heads, new lengths, stages that are recomputed in part, and PEFT."""

import copy
import random

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import shoestring
from peak import peak_of
from shoestring.recompute import Chain, plan
from shoestring.torch import fit_memory

WORDS = 3000


def llama(words=WORDS, kind="Llama", layers=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = getattr(transformers, f"{kind}Config")(vocab_size=words, **sizes, **heads)
    return getattr(transformers, f"{kind}ForCausalLM")(config).train()


def batch_of(rows, length, words=WORDS):
    tokens = torch.randint(words, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, batch, *, autocast=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        output = model(**batch)
    (0.5 * output["loss"]).backward()
    return output


def outcome(model, batch, **options):
    model.zero_grad()
    loss = step(model, batch, **options)["loss"].detach()
    return [loss, *(p.grad for p in model.parameters() if p.grad is not None)]


def least_budget(model, batch):
    with pytest.raises(shoestring.BudgetTooSmall) as refusal:
        fit_memory(model, batch, 1)
    return refusal.value.minimum


def assert_near(found, wanted, share=1e-5):
    for one, other in zip(found, wanted, strict=True):
        assert one.dtype == other.dtype
        assert (one - other).norm() <= share * other.norm() + 1e-12


@pytest.mark.parametrize("kind", ["Llama", "Gemma2"])
def test_whole_logits_never_exist_and_can_still_be_read(kind):
    plain, batch = llama(kind=kind, layers=2), batch_of(8, 64)
    model = copy.deepcopy(plain)
    budget = least_budget(model, batch)
    assert budget < 1.5 * 8 * 64 * WORDS * 4
    fit_memory(model, batch, budget)
    assert_near(outcome(model, batch), outcome(plain, batch))
    assert peak_of(lambda: step(model, batch)) <= budget
    assert torch.equal(step(model, batch).logits.argmax(-1), plain(**batch).logits.argmax(-1))

    output = step(model, batch)
    kept = step(model, batch).logits.clone()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    assert kept.requires_grad
    assert torch.equal(kept, plain(**batch).logits)
    assert output.logits.shape == (8, 64, WORDS)
    with pytest.raises(shoestring.Error, match="before the optimizer's step"):
        output.logits.sum()


class Tagger(nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        torch.manual_seed(0)
        layers = (layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.Tanh()))
        self.layers, self.loss_of = nn.Sequential(*layers, nn.Linear(16, WORDS)), loss_of

    def forward(self, inputs, targets):
        return {"loss": self.loss_of(self.layers(inputs), targets)}


def written_to_first(logits, targets):
    flat, scaled = logits.view(-1, WORDS), 2 * logits
    logits[..., 0] = -5
    return functional.cross_entropy(flat, targets.flatten()) + scaled[..., 0].mean()


LOSSES = {
    "module": lambda x, y: nn.CrossEntropyLoss(label_smoothing=0.1)(x.flatten(0, 1), y.flatten()),
    "axes": lambda x, y: functional.cross_entropy(x.transpose(1, 2) / 3, y, reduction="sum"),
    "shifted": lambda x, y: functional.cross_entropy(
        x[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].flatten(), torch.linspace(1, 2, WORDS)
    ),
    "masked": lambda x, y: functional.cross_entropy(x[y > 99], y[y > 99]),
    "each": lambda x, y: (
        functional.cross_entropy(x.permute(0, 2, 1), y, reduction="none") * y
    ).mean(),
    "written": written_to_first,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_linear_layer_and_any_cross_entropy_give_the_plain_gradients(name):
    plain = Tagger(LOSSES[name])
    batch = {"inputs": torch.randn(4, 64, 16), "targets": batch_of(4, 64)["labels"]}
    budget = least_budget(model := copy.deepcopy(plain), batch)
    assert (budget < 4 * 64 * WORDS * 4) == (name != "written")
    assert_near(outcome(fit_memory(model, batch, budget), batch), outcome(plain, batch))


def test_a_batch_with_no_target_gives_gradients_of_zero():
    model = Tagger(LOSSES["module"])
    batch = {"inputs": torch.randn(4, 64, 16), "targets": torch.full((4, 64), -100)}
    loss, *gradients = outcome(fit_memory(model, batch, least_budget(model, batch)), batch)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


def test_a_chunked_loss_can_be_differentiated_twice_or_again():
    plain = Tagger(LOSSES["module"])
    batch = {"inputs": torch.randn(4, 64, 16), "targets": batch_of(4, 64)["labels"]}
    model = fit_memory(copy.deepcopy(plain), batch, 2 * least_budget(plain, batch))

    def gradients(model):
        loss, weights = model(**batch)["loss"], list(model.parameters())
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        again = torch.autograd.grad(3 * loss, weights, retain_graph=True)
        penalty = torch.autograd.grad(loss, weights[0], create_graph=True)[0].square().sum()
        return [*first, *again, *torch.autograd.grad(penalty, weights)]

    assert_near(gradients(model), gradients(plain), 1e-4)


def test_stages_keep_their_products_and_change_no_bit(monkeypatch):
    monkeypatch.setattr("shoestring.torch._memory.measuring.calls.DearPart", as_if_quick)
    plain, batch = llama(100, layers=6), batch_of(4, 64, 100)
    step(plain, batch)
    budget = int(0.8 * peak_of(lambda: step(plain, batch | {"use_cache": False})))
    model = fit_memory(copy.deepcopy(plain), batch, budget)
    assert model.memory_plan.partial
    torch.testing.assert_close(outcome(model, batch), outcome(plain, batch), rtol=0, atol=0)
    assert peak_of(lambda: step(model, batch)) <= budget

    def products(model):
        with FlopCounterMode(display=False) as counter:
            step(model, batch)
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert products(model) == products(plain)


def as_if_quick(operations, nbytes, _share):
    """At this size, Python's own time would decide."""
    return shoestring.torch._memory.profiles.DearPart(operations, nbytes, 0.1)


def test_the_planner_gives_up_the_cheap_parts_first():
    chain = Chain([10] * 6, [20] * 6 + [0], [1] * 7, [1] + [21] * 6, [0] * 6, [1] * 7)
    parts = [(5, 1.0)] * 6
    assert not plan(chain, 200, dear_parts=parts).partial
    roomy, tight = (plan(chain, budget, dear_parts=parts) for budget in (100, 45))
    assert (roomy.partial, roomy.time) == ((0, 1), 182)
    assert tight.peak <= 45
    assert tight.partial[0] > 0
    assert tight.time < plan(chain, 45).time


@pytest.mark.parametrize("autocast", [False, True])
def test_new_lengths_are_planned_without_a_rehearsal_and_keep_the_budget(autocast):
    plain, sample, draws = llama(100), batch_of(4, 96, 100), random.Random(0)
    model = copy.deepcopy(plain)
    with torch.autocast("cpu", enabled=autocast):
        budget = int(1.3 * least_budget(model, sample))
        fit_memory(model, sample, budget)
    plans = []
    for rows, length in [(draws.randint(2, 4), draws.randint(8, 96)) for _ in range(8)] + [
        (4, 100)
    ]:
        batch = batch_of(rows, length, 100)
        found = outcome(model, batch, autocast=autocast)
        torch.testing.assert_close(found, outcome(plain, batch, autocast=autocast), rtol=0, atol=0)
        assert peak_of(lambda batch=batch: step(model, batch, autocast=autocast)) <= budget
        plans.append(model.memory_plan)
    measured = [
        f for cache in model.forward._plans.values() for f in cache.plans if not f.is_predicted
    ]
    assert len(measured) <= 1 + autocast
    assert min(each.overhead for each in plans) == 0 < plans[-1].overhead


LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
METHODS = {
    "lora": peft.LoraConfig("CAUSAL_LM", **LORA, lora_dropout=0.1),
    "dora": peft.LoraConfig("CAUSAL_LM", **LORA, use_dora=True),
    "prefix": peft.PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=4),
    "prompt": peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=4),
}


@pytest.mark.parametrize("name", METHODS)
def test_pefts_methods_give_the_plain_gradients(name):
    plain, batch = peft.get_peft_model(llama(), METHODS[name]), batch_of(4, 48)
    if name == "lora":
        plain.add_adapter("other", METHODS[name])
    model = copy.deepcopy(plain)
    fit_memory(model, batch, int(1.1 * least_budget(model, batch)))
    assert model.memory_plan.overhead > 0
    for adapter in ["default", "other"][: len(plain.peft_config)]:
        for each in (model, plain) if name == "lora" else ():
            each.set_adapter(adapter)
        assert_near(outcome(model, batch), outcome(plain, batch), 1e-4)


def test_a_chunked_head_follows_autocast():
    plain, batch = llama(), batch_of(4, 48)
    with torch.autocast("cpu"):
        model = fit_memory(copy.deepcopy(plain), batch, least_budget(plain, batch))
    assert_near(outcome(model, batch, autocast=True), outcome(plain, batch, autocast=True), 0.02)
