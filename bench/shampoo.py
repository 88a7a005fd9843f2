"""Shampoo beside AdamW and a published SOAP: from scratch, and on a LoRA fine-tune."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import transformer
from processes import on_ranks
from shoestring.torch import Shampoo
from tables import print_table

_Maker = Callable[[list[torch.Tensor], float], Any]  # of an optimizer, for weights and a rate
_HUB_MODEL = "distilbert/distilgpt2"


class _Run(NamedTuple):
    loss: float
    seconds: float
    optimizer_seconds: float
    state: int


def report() -> None:
    """Prints each optimizer at its best rate, and the cost of packets. None has weight decay."""
    adamw_state = 2 * sum(p.nbytes for p in transformer.Transformer(128, 2).parameters())
    _compare(
        "From scratch",
        _from_scratch,
        (3e-3, 6e-3, 1.2e-2),
        {
            "AdamW": (_adamw, 300),
            "Shampoo": (Shampoo, 180),
            "Shampoo, in 0.75 of AdamW's state": (
                partial(Shampoo, budget=3 * adamw_state // 4),
                180,
            ),
        },
    )
    half = _from_scratch(_published_soap, 1e-3, 11).state // 2
    soap = partial(Shampoo, method="soap_qr", budget=half)
    rivals = {"published SOAP": (_published_soap, 240), "SOAP, in half its state": (soap, 240)}
    _compare("From scratch", _from_scratch, (3e-3, 6e-3, 1.2e-2), rivals)
    rivals = {"AdamW": (_adamw, 40), "Shampoo": (Shampoo, 32)}
    _compare("LoRA on distilgpt2", _fine_tune, (1.5e-3, 3e-3, 6e-3), rivals)

    whole, packed = (on_ranks(2, _with_ratio, ratio) for ratio in (None, 16))
    row = ["Shampoo", f"{whole:.3f}", f"{packed:.3f}", f"{packed / whole - 1:+.2%}"]
    print_table(["On two ranks", "Whole", "At 16×", "Change"], [row])


def _compare(
    title: str,
    train: Callable[[_Maker, float, int], _Run],
    rates: tuple[float, ...],
    rivals: dict[str, tuple[Any, int]],
) -> None:
    def row(name: str) -> list[str]:
        make, steps = rivals[name]
        runs = [train(make, rate, steps) for rate in rates]
        best = min(runs)
        times = f"{best.seconds:.1f}", f"{1e3 * best.optimizer_seconds / steps:.1f}"
        losses = ", ".join(f"{run.loss:.3f}" for run in runs)
        return [name, str(steps), losses, *times, f"{best.state / 1e6:.1f}"]

    at_rates = f"Loss at {', '.join(f'{rate:g}' for rate in rates)}"
    print_table(
        [title, "Steps", at_rates, "Seconds", "Optimizer's ms", "State MB"], map(row, rivals)
    )


def _adamw(weights: list[torch.Tensor], rate: float) -> Any:
    return torch.optim.AdamW(weights, rate, (0.9, 0.95), weight_decay=0, fused=True)


def _published_soap(weights: list[torch.Tensor], rate: float) -> Any:
    import pytorch_optimizer

    settings = {"weight_decay": 0, "precondition_1d": True, "precondition_frequency": 10}
    return pytorch_optimizer.SOAP(weights, rate, **settings)


def _from_scratch(make: _Maker, rate: float, steps: int) -> _Run:
    model = transformer.Transformer(width=128, depth=2)
    losses = map(model, transformer.batches(0))
    return _train(make(list(model.parameters()), rate), losses, steps, model.held_out_loss)


def _fine_tune(make: _Maker, rate: float, steps: int) -> _Run:
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(_HUB_MODEL)
    model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear"))
    held_out, rows = _text()[:24], _text()[24:]
    losses = (model(batch, labels=batch).loss for batch in rows.split(2))
    optimizer = make([p for p in model.parameters() if p.requires_grad], rate)
    return _train(optimizer, losses, steps, lambda: float(model(held_out, labels=held_out).loss))


@cache
def _text() -> torch.Tensor:
    """Gives Python's language reference, as shuffled rows of 64 tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_HUB_MODEL)
    rows = torch.tensor(tokenizer.encode("\n".join(topics.values()), verbose=False)).unfold(
        0, 64, 64
    )
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def _train(
    optimizer: Any, losses: Iterator[torch.Tensor], steps: int, evaluate: Callable[[], float]
) -> _Run:
    schedule, begin, stepping = transformer.schedule(optimizer, steps), time.process_time(), 0.0
    for _ in range(steps):
        optimizer.zero_grad()
        next(losses).backward()
        start = time.process_time()
        optimizer.step()
        stepping += time.process_time() - start
        schedule.step()
    seconds = time.process_time() - begin
    held = pytree.tree_leaves(list(optimizer.state.values()))
    state = sum(each.nbytes for each in held if isinstance(each, torch.Tensor))
    with torch.no_grad():
        return _Run(evaluate(), seconds, stepping, state)


def _with_ratio(ratio: float | None) -> float:
    """Both ranks draw the same batches, so their gradients need no averaging."""
    return _from_scratch(partial(Shampoo, ratio=ratio), 6e-3, 180).loss
