"""What a method of data-parallel training is, when all of its ranks run in one process."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import nn

WEIGHT_DECAY = 0.1

# Runs forward and backward on a model, with a rank's next batch and this factor on the loss.
Backward = Callable[[nn.Module, int, float], None]


class Method(ABC):
    """Trains `models`, which are one for each rank or one for all.

    Attributes:
        bytes_sent: By one rank, so far.
    """

    def __init__(self, models: Sequence[nn.Module], ranks: int, rate: float, clips: bool) -> None:
        self.models, self.ranks, self.clips, self.bytes_sent = models, ranks, clips, 0.0
        self.optimizers = [self.make_optimizer(model, rate) for model in models]

    def make_optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        """Gives the one that each rank runs."""
        return torch.optim.AdamW(
            model.parameters(), rate, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True
        )

    @abstractmethod
    def step(self, backward: Backward) -> None:
        """Takes one step on every rank."""

    def finish(self) -> dict[str, float]:
        """Leaves the result in the first model, and gives any figures of its own."""
        for buffers in zip(*(model.buffers() for model in self.models), strict=True):
            if buffers[0].is_floating_point():
                buffers[0].copy_(torch.stack(buffers).mean(0))
        return {}

    def apply_gradients(self, index: int) -> None:
        """Clips one model's, steps its optimizer, and clears them."""
        if self.clips:
            nn.utils.clip_grad_norm_(self.models[index].parameters(), 1.0, foreach=True)
        self.optimizers[index].step()
        self.optimizers[index].zero_grad()


class LocalSteps(Method):
    """Each rank has a model and an optimizer of its own."""

    def __init__(self, model: nn.Module, ranks: int, rate: float, clips: bool) -> None:
        super().__init__([copy.deepcopy(model) for _ in range(ranks)], ranks, rate, clips)
        self.steps = 0

    def step(self, backward: Backward) -> None:
        """As `Method.step`."""
        for rank, model in enumerate(self.models):
            backward(model, rank, 1)
            self.apply_gradients(rank)
        self.steps += 1
