"""The model, the data and the training. Nothing here knows of packets."""

import numpy as np
import torch
from torch import nn

from shoestring._demo import fashion_mnist

Examples = tuple[torch.Tensor, torch.Tensor]


def make_model() -> nn.Module:
    """Gives a CNN of 814,000 values."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def load_share(share: int, shares: int, *, is_training: bool) -> Examples:
    """Gives one node's examples. Each node has more of some classes than of others."""
    examples = fashion_mnist.load(fashion_mnist.find(print))[0 if is_training else 1]
    random = np.random.default_rng(0)
    borders = random.dirichlet(np.ones(shares), size=10).cumsum(axis=1)[examples.labels, :-1]
    is_mine = (random.random((len(borders), 1)) > borders).sum(axis=1) == share
    images = torch.from_numpy(examples.images[is_mine]).reshape(-1, 1, 28, 28)
    return images, torch.from_numpy(examples.labels[is_mine]).long()


def train(model: nn.Module, examples: Examples, steps: int, rate: float) -> None:
    """Takes steps of SGD with momentum, on batches of 32."""
    images, labels = examples
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    for batch in torch.randint(len(labels), (steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


def accuracy(model: nn.Module, examples: Examples) -> float:
    """Gives the share of right answers."""
    images, labels = examples
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(dim=1) for batch in images.split(200)])
    return float((guesses == labels).float().mean())
