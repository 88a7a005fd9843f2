"""Hugging Face's Trainer on two ranks, with and without `attach`."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist

import shoestring.transformers
from corpus import trainer_run
from processes import loopback_bytes, on_ranks, pass_as_launched
from tables import print_table

_STEPS, _SEEDS, _RATIO = 44, (0, 1, 2), 300
_RATES = {"in full": 5e-5, "with LoRA": 1e-3}


class _Run(NamedTuple):
    loss: float
    seconds: float  # a step
    nbytes: float  # that a rank sends, start-up included


def report() -> None:
    """Prints one table. Nothing else should use the loopback interface meanwhile."""
    header = ["distilgpt2", "Loss", "Change", "Seconds a step", "Change", "MB that a rank sends"]
    print_table(header, (row for way in _RATES for row in _rows(way)))


def _rows(way: str) -> list[list[str]]:
    pairs = [[on_ranks(2, _train, way, r, seed) for r in (None, _RATIO)] for seed in _SEEDS]
    runs = list(zip(*pairs, strict=True))
    means = [_Run(*map(statistics.fmean, zip(*each, strict=True))) for each in runs]
    return [
        [
            f"{way}, {name}",
            f"{mean.loss:.3f} ± {statistics.stdev(run.loss for run in each):.3f}",
            f"{mean.loss / means[0].loss - 1:+.1%}",
            f"{mean.seconds:.2f}",
            f"{mean.seconds / means[0].seconds - 1:+.1%}",
            f"{mean.nbytes / 1e6:,.1f}",
        ]
        for name, each, mean in zip(("plain", f"at {_RATIO}×"), runs, means, strict=True)
    ]


def _train(way: str, ratio: float | None, seed: int) -> _Run:
    pass_as_launched()
    torch.manual_seed(seed)
    model = trainer_run.pretrained()
    if way == "with LoRA":
        config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": _STEPS, "learning_rate": _RATES[way], "save_strategy": "no"}
        trainer = trainer_run.trainer_of(model, Path(folder), seed=seed, **settings)
        dist.barrier()
        start, before = time.perf_counter(), loopback_bytes()
        if ratio:
            shoestring.transformers.attach(trainer, ratio=ratio)
        trainer.train()
        seconds, nbytes = time.perf_counter() - start, loopback_bytes() - before
        return _Run(trainer.evaluate()["eval_loss"], seconds / _STEPS, nbytes / 2)
