"""`fit_memory` on pretrained models, beside the checkpointing that their users have."""

import copy
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint_sequential

from peak import peak_of
from shoestring.recompute import tradeoff
from shoestring.torch import fit_memory
from tables import print_table

_SHARES = (0.75, 0.5, 0.3)
_SEGMENTS, _ROUNDS = 4, 3
_SLACKS = (1.01, 1.005, 1.0)


def report(names: tuple[str, ...] = ("GPT-2", "ResNet-50")) -> None:
    """Prints a table for each model. All of a table's steps are timed in turn."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        model, sample = _load(name)
        variants = list(_variants(model, sample))
        times = [[_steady(variant, sample) for _, variant, *_ in variants] for _ in range(_ROUNDS)]
        rows = (
            [
                label,
                f"{budget / 1e6:,.1f}" if budget else "",
                f"{peak / 1e6:,.1f}",
                f"{variant.memory_plan.time:.2f}" if budget else "",
                f"{statistics.median(chain(*own)):.2f}",
            ]
            for (label, variant, budget, peak), *own in zip(variants, *times, strict=True)
        )
        print_table([name, "Budget MB", "Peak MB", "Predicted s", "Measured s"], rows)


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    if name == "GPT-2":
        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        tokens = torch.randint(50257, (1, 512))
        return model.train(), {"input_ids": tokens, "labels": tokens, "use_cache": False}
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.train(), {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)}


def _variants(model: Any, sample: dict[str, Any]) -> Iterator[tuple[str, Any, int, int]]:
    """Gives a label, a model, its budget or 0, and its peak. All share weights and gradients."""

    def twin() -> Any:
        return copy.deepcopy(model, {id(p): p for p in model.parameters()})

    def peak(variant: Any) -> int:
        return peak_of(partial(_step, variant, sample))

    def fitted(label: str, budget: int) -> tuple[str, Any, int, int]:
        label += ", or the least" if least > budget else ""
        variant = fit_memory(twin(), sample, budget := max(budget, least))
        return label, variant, budget, peak(variant)

    _step(model, sample)  # Gradients now exist, and are outside every peak.
    least, _ = tradeoff(fit_memory(twin(), sample, None).memory_plan.chain)[0]
    yield "no recomputation", model, 0, (whole := peak(model))
    for share in _SHARES:
        yield fitted(f"`fit_memory` at {share:.0%}", int(share * whole))

    peers = {f"`checkpoint_sequential`, {_SEGMENTS} segments": _in_segments(twin())}
    if model.supports_gradient_checkpointing:
        peers["Hugging Face's switch"] = switched = twin()
        switched.activation_checkpointing_enable()
    for label, peer in peers.items():
        yield label, peer, 0, (theirs := peak(peer))
        # A plan's own account is a little high, so equal peaks need a slightly larger budget.
        for slack in _SLACKS:
            if (ours := fitted("`fit_memory` at that peak", int(slack * theirs)))[-1] <= theirs:
                break
        yield ours


def _steady(model: Any, sample: dict[str, Any]) -> list[float]:
    """Leaves out a first step, whose page faults depend on the heap that another model left."""
    return [_step(model, sample) for _ in range(3)][1:]


def _step(model: Any, sample: dict[str, Any]) -> float:
    start = time.perf_counter()
    output = model(**sample)
    output.loss.backward()
    return time.perf_counter() - start


def _in_segments(model: Any) -> Any:
    if hasattr(model, "transformer"):
        model.transformer.h = torch.nn.ModuleList([_Segments(model.transformer.h)])
    else:
        encoder = model.resnet.encoder
        blocks = [block for stage in encoder.stages for block in stage.layers]
        encoder.stages = torch.nn.ModuleList([_Segments(blocks)])
    return model


class _Segments(torch.nn.ModuleList):  # type: ignore[misc]
    def forward(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs all of its blocks, each with the same further arguments."""
        calls = [lambda x, block=block: block(x, *args, **kwargs) for block in self]
        return checkpoint_sequential(calls, _SEGMENTS, hidden, use_reentrant=False)
