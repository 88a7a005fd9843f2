"""A small transformer that predicts bytes, and real text for it."""

import math
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

CONTEXT, BATCH = 64, 8
_PEAK_RATE = 1e-3


class Transformer(nn.Module):
    """Gives the mean loss on a batch of windows. It is seeded, so all ranks make the same one."""

    def __init__(self, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """In nats for each byte."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(windows[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def held_out_loss(self) -> float:
        """On 128 windows that no rank trains on."""
        with torch.no_grad():
            return float(self(_windows()[:128]))


def adamw(model: nn.Module, steps: int) -> tuple[torch.optim.Optimizer, LambdaLR]:
    """Gives AdamW and its schedule."""
    optimizer = torch.optim.AdamW(model.parameters(), _PEAK_RATE, (0.9, 0.95), fused=True)
    return optimizer, schedule(optimizer, steps)


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """Warms up over a tenth of the steps, and decays as a cosine."""

    def share(step: int) -> float:
        return min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)

    return LambdaLR(optimizer, share)


def batches(rank: int) -> Iterator[torch.Tensor]:
    """Draws one rank's batches without end."""
    windows, generator = _windows()[128:], torch.Generator().manual_seed(rank)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]


@cache
def _windows() -> torch.Tensor:
    """Cuts up the top level of Python's standard library, some 4 MB of code and prose."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, sources))), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, CONTEXT).long()
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
