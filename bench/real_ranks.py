"""The contest's GPT, for ranks that are processes of their own."""

import torch
from torch import nn

from contest.tasks import TASKS
from contest.training import loss_of, share_of_peak

STEPS = 600
_TASK = TASKS["gpt"]


def new_model(seed: int) -> nn.Module:
    """Gives the same on every rank."""
    torch.manual_seed(seed)
    return _TASK.model()


def adamw(model: nn.Module, rate: float = _TASK.rate) -> torch.optim.Optimizer:
    """Is set as in the contest."""
    return torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0.1)


def take_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    stream: int,
    step: int,
    steps: int = STEPS,
    part: slice = slice(None),
) -> None:
    """Trains on a part of that stream's batch for that step."""
    (examples,), _ = _TASK.examples()
    draws = torch.Generator().manual_seed(stream * 100_000 + step)
    batch = examples[torch.randint(len(examples), (_TASK.batch,), generator=draws)]
    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * share_of_peak(step, steps)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(batch[part])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def held_out_loss(model: nn.Module) -> float:
    """In nats for each byte."""
    return loss_of(model, _TASK.examples()[1])
