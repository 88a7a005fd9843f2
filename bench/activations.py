"""`fit_memory` on a pretrained ResNet-50, beside the checkpointing that its users have."""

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


def report() -> None:
    """Prints a table, all of whose steps are timed in turn."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    sample = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)}
    variants = list(_variants(model.train(), sample))
    times = [[steady_steps(variant, sample) for _, variant, *_ in variants] for _ in range(_ROUNDS)]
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
    print_table(["ResNet-50", "Budget MB", "Peak MB", "Predicted s", "Measured s"], rows)


def _variants(model: Any, sample: dict[str, Any]) -> Iterator[tuple[str, Any, int, int]]:
    """Gives a label, a model, its budget or 0, and its peak. All share weights and gradients."""

    def twin() -> Any:
        return copy.deepcopy(model, {id(p): p for p in model.parameters()})

    def peak(variant: Any) -> int:
        return peak_of(partial(timed_step, variant, sample))

    def fitted(label: str, budget: int) -> tuple[str, Any, int, int]:
        label += ", or the least" if least > budget else ""
        variant = fit_memory(twin(), sample, budget := max(budget, least))
        return label, variant, budget, peak(variant)

    timed_step(model, sample)  # Gradients now exist, and are outside every peak.
    least, _ = tradeoff(fit_memory(twin(), sample, None).memory_plan.chain)[0]
    yield "no recomputation", model, 0, (whole := peak(model))
    for share in _SHARES:
        yield fitted(f"`fit_memory` at {share:.0%}", int(share * whole))

    peer = _in_segments(twin())
    yield f"`checkpoint_sequential`, {_SEGMENTS} segments", peer, 0, (theirs := peak(peer))
    # A plan's own account is a little high, so equal peaks need a slightly larger budget.
    for slack in _SLACKS:
        if (ours := fitted("`fit_memory` at that peak", int(slack * theirs)))[-1] <= theirs:
            break
    yield ours


def steady_steps(model: Any, sample: dict[str, Any]) -> list[float]:
    """Leaves out a first step, whose page faults depend on the heap that another model left."""
    return [timed_step(model, sample) for _ in range(3)][1:]


def timed_step(model: Any, sample: dict[str, Any]) -> float:
    """Gives the seconds of a forward and a backward pass, with the output held throughout."""
    start = time.process_time()
    output = model(**sample)
    output.loss.backward()
    return time.process_time() - start


def _in_segments(model: Any) -> Any:
    encoder = model.resnet.encoder
    blocks = [block for stage in encoder.stages for block in stage.layers]
    encoder.stages = torch.nn.ModuleList([_Segments(blocks)])
    return model


class _Segments(torch.nn.ModuleList):  # type: ignore[misc]
    def forward(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs all of its blocks, each with the same further arguments."""
        calls = [lambda x, block=block: block(x, *args, **kwargs) for block in self]
        return checkpoint_sequential(calls, _SEGMENTS, hidden, use_reentrant=False)
