"""Updates of a small convolutional network and a small transformer, trained from scratch."""

import copy
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from corpus import training
from shoestring._demo import federated
from shoestring._demo.network import Weights

WIDTH = 192
CONTEXT = 64


def cnn() -> tuple[Weights, Weights]:
    """Gives one client's update in round 6 of the demo's task, with three convolutions."""
    training.begin()
    images, labels = training.pictures()
    shares = federated.split(labels.numpy(), np.random.default_rng(0))
    model = nn.Sequential()
    for inputs, outputs in pairwise((1, 32, 64, 128)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        model.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(1152, 256), nn.ReLU(), nn.Linear(256, 10)])

    def train_locally(share: torch.Tensor) -> Weights:
        local = copy.deepcopy(model)

        def loss() -> torch.Tensor:
            batch = share[torch.randint(len(share), (federated.BATCH,))]
            return cross_entropy(local(images[batch]), labels[batch])

        training.descend(torch.optim.SGD(local.parameters(), federated.RATE), loss, federated.STEPS)
        return training.snapshot(local)

    for _ in range(6):
        old = training.snapshot(model)
        trained = [train_locally(torch.from_numpy(share)) for share in shares]
        mean = federated.average(trained, shares)
        model.load_state_dict({name: torch.from_numpy(x) for name, x in mean.items()}, strict=False)
    return trained[0], old


def gpt_adamw() -> tuple[Weights, Weights]:
    """Gives 25 AdamW steps of a two-block transformer that predicts bytes, after 200 others."""
    new, old, _ = _train_transformer()
    return new, old


def gpt_grad() -> tuple[Weights, Weights]:
    """Gives the last gradient of that transformer."""
    *_, gradient = _train_transformer()
    return gradient, {name: np.zeros_like(array) for name, array in gradient.items()}


@cache
def _train_transformer() -> tuple[Weights, Weights, Weights]:
    training.begin()
    text = torch.tensor(list(training.TEXT.encode()))
    blocks = [
        nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(2)
    ]
    tokens, places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
    model = nn.ModuleList([tokens, places, *blocks, head])
    mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def loss() -> torch.Tensor:
        batch = training.windows(text, 16, CONTEXT + 1)
        hidden = tokens(batch[:, :-1]) + places.weight
        for block in blocks:
            hidden = block(hidden, mask, is_causal=True)
        return cross_entropy(head(hidden).flatten(0, 1), batch[:, 1:].flatten())

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    training.descend(optimizer, loss, 200)
    old = training.snapshot(model)
    training.descend(optimizer, loss, 25)
    gradient = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    return training.snapshot(model), old, gradient
