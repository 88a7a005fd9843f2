"""Trains a deep residual network in a third of its activation memory, and saves its profile.

python examples/fit_memory.py [PROFILE]
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
from torch import nn

import pictures
import shoestring.torch


class Block(nn.Sequential):  # type: ignore[misc]
    """Adds what its layers give to their input."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """As `nn.Module.forward`."""
        return hidden + super().forward(hidden)


torch.manual_seed(0)
blocks = [
    Block(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 128))
    for _ in range(16)
]
model = nn.Sequential(nn.Linear(784, 128), *blocks, nn.Linear(128, 10))

shoestring.torch.fit_memory(model, torch.zeros(64, 784), budget="3MB")
plan = model.memory_plan
print(f"Peak {plan.peak:,} bytes, for {plan.overhead:.0%} more time: {plan.schedule}")

optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for loss in pictures.losses(model, 60, seed=0):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"Accuracy {pictures.accuracy(model.eval()):.1%}")

if sys.argv[1:]:  # for `shoestring plan`
    Path(sys.argv[1]).write_text(json.dumps(dataclasses.asdict(plan.chain)))
