"""What the distributed examples share: a perceptron, and Fashion-MNIST in batches."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import nn

from shoestring._demo import fashion_mnist


def make_model() -> nn.Module:
    """Gives the same 670,000 weights on every call."""
    torch.manual_seed(0)
    hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(512, 10))


def losses(model: nn.Module, steps: int, seed: int) -> Iterator[torch.Tensor]:
    """Gives the loss on one batch of 64 after another."""
    images, labels = _examples()[0]
    generator = torch.Generator().manual_seed(seed)
    for batch in torch.randint(len(labels), (steps, 64), generator=generator):
        yield nn.functional.cross_entropy(model(images[batch]), labels[batch])


def accuracy(model: nn.Module) -> float:
    """On the test images."""
    images, labels = _examples()[1]
    with torch.no_grad():
        return float((model(images).argmax(dim=1) == labels).float().mean())


@cache
def _examples() -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = fashion_mnist.load(fashion_mnist.find(print))
    return [(torch.from_numpy(part.images), torch.tensor(part.labels).long()) for part in parts]
