"""Runs that are kept in tests/format/checkpoints. As a program, it adds those that are missing.

A file is a list with an item for each of two ranks: its "model" and its "state" in mid-run, and its
weights two steps "later". Those steps exchange exact updates and refresh no preconditioner, so
they depend neither on the encoder nor on the eigensolver. Sync has no exact mode, so its weights
are those after `finish`, and are to be met only roughly. It has a meeting under way.
"""

from pathlib import Path

import torch
from torch import nn

import shoestring.torch
from ranks import flat, run

FOLDER = Path(__file__).parents[2] / "format/checkpoints"
KINDS = [
    "ddp",
    "diloco",
    "shampoo",
    "soap_eigh",
    "soap_qr",
    "sync",
    "ddp_2",
    "diloco_2",
    "shampoo_2",
]


class Training:
    def __init__(self, kind, *, is_exact):
        kind = kind.removesuffix("_2")  # the version of the state dict
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(24, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)
        )
        self.forward = self.model
        self.optimizers = [torch.optim.SGD(self.model.parameters(), lr=0.1)]
        budget = {"max_bytes": 10_000 if is_exact else 300}
        if kind == "ddp":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
            self.owner = shoestring.torch.compress_gradients(self.forward, **budget)
        elif kind == "diloco":
            self.owner = shoestring.torch.DiLoCo(self.model, local_steps=2, **budget)
            self.optimizers.append(self.owner)
        elif kind == "sync":
            self.owner = shoestring.torch.Sync(self.model, self.optimizers[0], ratio=0.5)
        else:
            self.owner = shoestring.torch.Shampoo(
                self.model.parameters(),
                lr=0.01,
                method=kind,
                frequency=4,
                momentum=0.5,
                block_limit=16,
                ratio=0.25 if is_exact else 8,
            )
            self.optimizers = [self.owner]

    def train(self, steps):
        for step in steps:
            inputs = torch.arange(32 * 24.0).square().add(step).sin().view(32, 24)
            self.model.zero_grad()
            (self.forward(inputs) - inputs[:, :4]).square().mean().backward()
            if step == 0 and isinstance(self.owner, shoestring.torch.Shampoo):
                self.model[1].bias.grad = None  # so that one parameter has waited
            for optimizer in self.optimizers:
                optimizer.step()


def resumed(kind, model, state):
    training = Training(kind, is_exact=True)
    training.model.load_state_dict(model)
    training.owner.load_state_dict(state)
    return training


def go_on(training):
    training.train([5, 6])
    if isinstance(training.owner, shoestring.torch.Sync):
        training.owner.finish()
    return flat(training.model.parameters())


def record(_rank, kind):
    training = Training(kind, is_exact=False)
    training.train(range(5))
    saved = {"model": training.model.state_dict(), "state": training.owner.state_dict()}
    return saved | {"later": go_on(resumed(kind, **saved))}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in KINDS:
        if not (path := FOLDER / f"{name}.pt").exists():
            torch.save(run(2, record, name), path)
