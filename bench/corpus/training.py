"""What the recipes that use torch share."""

import os
from collections.abc import Callable
from pydoc_data.topics import topics

import torch

from shoestring._demo import fashion_mnist
from shoestring._demo.network import Weights

TEXT = "\n".join(topics.values())  # Python's language reference, which every Python has


def begin() -> None:
    """Seeds torch and gives it all CPUs. Timings set it back to one."""
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))


def pictures() -> tuple[torch.Tensor, torch.Tensor]:
    """Gives Fashion-MNIST's training images, with one channel, and their labels."""
    examples, _ = fashion_mnist.load(fashion_mnist.find(announce=print))
    images = torch.from_numpy(examples.images).view(-1, 1, 28, 28)
    return images, torch.tensor(examples.labels, dtype=torch.long)


def windows(tokens: torch.Tensor, count: int, length: int) -> torch.Tensor:
    """Draws a batch of stretches of the text."""
    return tokens[torch.randint(len(tokens) - length, (count, 1)) + torch.arange(length)]


def snapshot(model: torch.nn.Module) -> Weights:
    """Copies the parameters, tied ones once."""
    return {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}


def descend(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor], steps: int) -> None:
    """Takes steps, each on a fresh batch's loss."""
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
