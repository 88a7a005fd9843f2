"""Two models for federated rounds on Fashion-MNIST, with their weights as lists of arrays."""

from functools import cache

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from shoestring._demo import fashion_mnist, federated

Weights = list[npt.NDArray[np.float32]]
NAMES = ("perceptron", "CNN")


class Task:
    """One model, and the training images shared unequally among some clients."""

    def __init__(self, name: str, clients: int, seed: int) -> None:
        torch.manual_seed(seed)
        self._model = _make_perceptron() if name == "perceptron" else _make_cnn()
        self._seed = seed
        self.initial = self._read()
        random, labels = np.random.default_rng(seed), _load()[0][1].numpy()
        self.shares = federated.split(labels, random, clients)

    def train(self, weights: Weights, client: int, server_round: int, steps: int) -> Weights:
        """Takes steps of SGD. The batches depend only on the seed, the client and the round."""
        self._write(weights)
        images, labels = _load()[0]
        random = np.random.default_rng([self._seed, client, server_round])
        optimizer = torch.optim.SGD(self._model.parameters(), federated.RATE)
        for batch in random.choice(self.shares[client], (steps, federated.BATCH)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self._model(images[batch]), labels[batch]).backward()
            optimizer.step()
        return self._read()

    def accuracy(self, weights: Weights) -> float:
        """Gives the percentage of the test images that are classed rightly."""
        self._write(weights)
        images, labels = _load()[1]
        with torch.no_grad():
            guesses = torch.cat([self._model(batch).argmax(dim=1) for batch in images.split(250)])
        return 100 * float((guesses == labels).float().mean())

    def _read(self) -> Weights:
        return [parameter.detach().numpy().copy() for parameter in self._model.parameters()]

    def _write(self, weights: Weights) -> None:
        for parameter, values in zip(self._model.parameters(), weights, strict=True):
            parameter.detach().copy_(torch.from_numpy(values))


@cache
def _load() -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = fashion_mnist.load(fashion_mnist.find(announce=print))
    return [(torch.from_numpy(p.images), torch.tensor(p.labels).long()) for p in parts]


def _make_perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def _make_cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return [convolution, nn.GroupNorm(4, outputs), nn.ReLU()]

    blocks = [*block(1, 16), *block(16, 32), *block(32, 64)]
    head = [nn.Flatten(), nn.Linear(1024, 192), nn.ReLU(), nn.Linear(192, 10)]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, *head)
