"""Shampoo beside AdamW and a published SOAP, on the small transformer."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import transformer
from shoestring.torch import Shampoo
from tables import print_table

_STEPS, _FEWER_STEPS = 300, 240
_RATES = (1.5e-3, 3e-3, 6e-3, 1.2e-2)
_METHODS = ("shampoo", "soap_qr")


def report() -> None:
    """Prints the losses, the cost of packets, and the time of a step."""
    runs = [("AdamW", _STEPS), *((method, _FEWER_STEPS) for method in _METHODS)]
    losses = {name: [_train(name, rate, steps) for rate in _RATES] for name, steps in runs}
    rows = ([name, str(steps), *(f"{loss:.3f}" for loss in losses[name])] for name, steps in runs)
    print_table(["Final loss", "Steps", *(f"at {rate:g}" for rate in _RATES)], rows)
    report_packets({"shampoo": _RATES[int(np.argmin(losses["shampoo"]))]})
    report_speed()


def report_packets(rates: dict[str, float]) -> None:
    """Prints each method's loss on two ranks, with its updates whole and as packets."""

    def row(name: str) -> list[str]:
        whole, packed = (_on_two_ranks(name, rates[name], ratio) for ratio in (None, 16))
        return [name, f"{whole:.3f}", f"{packed:.3f}", f"{packed / whole - 1:+.2%}"]

    print_table(["On two ranks", "Whole", "At 16×", "Change"], map(row, rates))


def report_speed() -> None:
    """Prints the mean time of an optimizer's step on the larger model, refreshes included."""
    names = ["AdamW", "published SOAP", "soap_qr", "soap_eigh", "shampoo"]
    runs = [_steps(name, transformer.Transformer(), 1e-3, 41) for name in names]
    _, *seconds = zip(*runs, strict=True)
    means = [statistics.fmean(own) for own in zip(*seconds, strict=True)]
    rows = (
        [n, f"{1e3 * t:.0f}", f"{t / means[1]:.2f}×"] for n, t in zip(names, means, strict=True)
    )
    print_table(["Optimizer", "ms a step", "Over the published SOAP"], rows)


def _train(name: str, rate: float, steps: int, ratio: float | None = None) -> float:
    model = transformer.Transformer(width=128, depth=2)
    for _ in _steps(name, model, rate, steps, ratio):
        pass
    return model.held_out_loss()


def _steps(
    name: str, model: Any, rate: float, steps: int, ratio: float | None = None
) -> Iterator[float]:
    """Gives the optimizer's seconds in each. No method has weight decay."""
    if name == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0)
    elif name == "published SOAP":
        import pytorch_optimizer

        settings = {"weight_decay": 0, "precondition_1d": True, "precondition_frequency": 10}
        optimizer = pytorch_optimizer.SOAP(model.parameters(), rate, **settings)
    else:
        optimizer = Shampoo(model.parameters(), rate, method=name, ratio=ratio)
    schedule, batches = transformer.schedule(optimizer, steps), transformer.batches(0)
    for _ in range(steps):
        optimizer.zero_grad()
        model(next(batches)).backward()
        start = time.perf_counter()
        optimizer.step()
        yield time.perf_counter() - start
        schedule.step()


def _on_two_ranks(name: str, rate: float, ratio: float | None) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        return pool.starmap(_rank, [(rank, folder, name, rate, ratio) for rank in range(2)], 1)[0]


def _rank(rank: int, folder: str, name: str, rate: float, ratio: float | None) -> float:
    """Both ranks draw the same batches, so their gradients need no averaging."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    return _train(name, rate, _FEWER_STEPS, ratio)
