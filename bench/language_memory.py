"""`fit_memory` on language models, beside two kinds of checkpointing, and at many lengths."""

import copy
import random
import statistics
import time
from functools import partial
from itertools import chain
from typing import Any

import peft
import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from activations import steady_steps, timed_step
from peak import peak_of
from shoestring import BudgetTooSmall
from shoestring.torch import fit_memory
from tables import print_table

# The hub's name, whether it gets an adapter, and a batch's shape.
_MODELS = {
    "SmolLM2 with LoRA": ("HuggingFaceTB/SmolLM2-135M-Instruct", True, (2, 256)),
    "distilgpt2": ("distilbert/distilgpt2", False, (4, 256)),
}
_ROUNDS, _STEPS = 2, 200
_ATEN = torch.ops.aten
_DEAR = [
    _ATEN.mm.default,
    _ATEN.addmm.default,
    _ATEN._scaled_dot_product_flash_attention_for_cpu.default,
]


def report() -> None:
    """Prints a table for each model, and one for batches of random lengths."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, (path, has_adapter, shape) in _MODELS.items():
        _report_peers(name, _load(path, has_adapter=has_adapter), _batch(*shape))
    _report_lengths(_load(_MODELS["distilgpt2"][0], has_adapter=True))


def _report_peers(name: str, model: Any, batch: dict[str, Any]) -> None:
    def twin() -> Any:
        return copy.deepcopy(model, {id(p): p for p in model.parameters()})

    timed_step(model, batch)  # Gradients now exist, and are outside every peak.
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, _DEAR)}
    variants = {"no recomputation": model}
    peaks = {"no recomputation": peak_of(partial(timed_step, model, batch))}

    def add(label: str, variant: Any) -> int:
        variants[label], peaks[label] = variant, peak_of(partial(timed_step, variant, batch))
        return peaks[label]

    for label, options in ("Hugging Face's switch", {}), ("selective checkpointing", selective):
        (peer := twin()).activation_checkpointing_enable({"use_reentrant": False, **options})
        add(label, peer)
    add(
        "`fit_memory` at the switch's peak",
        fit_memory(twin(), batch, peaks["Hugging Face's switch"]),
    )
    least = 0
    try:
        fit_memory(twin(), batch, 1)
    except BudgetTooSmall as error:
        least = error.minimum

    rounds = [
        [steady_steps(variant, batch) for variant in variants.values()] for _ in range(_ROUNDS)
    ]
    seconds = [statistics.median(chain(*own)) for own in zip(*rounds, strict=True)]
    rows = (
        [label, f"{peaks[label] / 1e6:,.0f}", f"{own:.2f}", f"{own / seconds[0] - 1:+.0%}"]
        for label, own in zip(variants, seconds, strict=True)
    )
    print_table([name, "Peak MB", "Seconds", "Added time"], rows)
    print(f"The least budget is {least / 1e6:,.0f} MB.\n", flush=True)


def _report_lengths(model: Any) -> None:
    sample, draws = _batch(1, 192), random.Random(0)
    timed_step(model, sample)
    budget = peak_of(partial(timed_step, model, sample)) // 3
    start = time.process_time()
    fit_memory(model, sample, budget)
    fitting, planning, stepping, peaks = time.process_time() - start, [], [], []
    find_plan = model.forward.find_plan

    def timed(*arguments: Any) -> Any:
        start = time.process_time()
        found = find_plan(*arguments)
        planning.append(time.process_time() - start)
        return found

    model.forward.find_plan = timed
    for batch in (_batch(1, draws.randint(8, 192)) for _ in range(_STEPS)):
        peaks.append(peak_of(lambda batch=batch: stepping.append(timed_step(model, batch))))  # type: ignore[misc]
    shares = (f"{own / sum(stepping):.1%}" for own in (sum(planning), fitting))
    headings = [
        "Budget MB",
        "Highest peak MB",
        "Planning, of the steps' time",
        "The first measuring",
    ]
    print_table(headings, [[f"{budget / 1e6:.1f}", f"{max(peaks) / 1e6:.1f}", *shares]])


def _load(path: str, *, has_adapter: bool) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    if has_adapter:
        model = peft.get_peft_model(
            model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear")
        )
    return model.train()


def _batch(rows: int, length: int) -> dict[str, Any]:
    tokens = torch.randint(40_000, (rows, length))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}
