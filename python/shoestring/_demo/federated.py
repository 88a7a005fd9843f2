"""Federated averaging, with the clients' updates sent whole or as packets."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

import shoestring
from shoestring._demo import network
from shoestring._demo.fashion_mnist import Examples
from shoestring._demo.network import Weights

CLIENTS = 10
CONCENTRATION = 0.3  # of the Dirichlet draw that shares each class out; lower is more unequal
WIDTHS = [784, 200, 200, 10]
STEPS = 40
BATCH = 32
RATE = 0.05
SCORED_ROUNDS = 5


@dataclass(frozen=True)
class Round:
    """The test accuracy after a round, and the bytes that all clients have moved so far."""

    accuracy: float
    uploaded: int
    downloaded: int


def train(
    examples: Examples,
    test: Examples,
    *,
    rounds: int,
    seed: int,
    ratio: float | None,
    downlink_ratio: float | None = None,
) -> Iterator[Round]:
    """Trains with each direction capped at its ratio, or whole.

    Runs of one seed see the same batches, and all clients know the first model.
    """
    random = np.random.default_rng(seed)
    shares = split(examples.labels, random)
    senders = [shoestring.Sender(ratio=ratio) for _ in shares]
    model = network.initialise(WIDTHS, random)
    publisher = shoestring.Publisher(model, ratio=downlink_ratio, error_feedback=True)
    uploaded = downloaded = 0

    for _ in range(rounds):
        trained = [train_locally(model, examples, share, random) for share in shares]
        if ratio is None:
            uploaded += sum(array.nbytes for local in trained for array in local.values())
            model = average(trained, shares)
        else:
            total = shoestring.Aggregator(base=model)
            for sender, local, share in zip(senders, trained, shares, strict=True):
                packet = sender.pack(local, base=model)
                uploaded += len(packet)
                total.add(packet, weight=len(share))
            model = total.finish()
        if downlink_ratio is None:
            downloaded += len(shares) * sum(array.nbytes for array in model.values())
        else:
            downloaded += len(shares) * len(publisher.publish(model))
            model = publisher.replica
        accuracy = float(np.mean(network.predict(model, test.images) == test.labels))
        yield Round(accuracy, uploaded, downloaded)


def train_locally(
    model: Weights, examples: Examples, share: npt.NDArray[np.intp], random: np.random.Generator
) -> Weights:
    """Gives a copy of the model after one client's steps on its share of the examples."""
    local = {name: array.copy() for name, array in model.items()}
    for batch in random.choice(share, (STEPS, BATCH)):
        network.descend(local, examples.images[batch], examples.labels[batch], RATE)
    return local


def score(history: list[Round]) -> float:
    """Gives the mean accuracy of the last rounds, which is steadier than the last one's."""
    return float(np.mean([past.accuracy for past in history[-SCORED_ROUNDS:]]))


def split(
    labels: npt.NDArray[np.uint8], random: np.random.Generator, clients: int = CLIENTS
) -> list[npt.NDArray[np.intp]]:
    """Gives each client's share of the examples."""
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = labels == label
        odds = random.dirichlet([CONCENTRATION] * clients)
        owners[members] = random.choice(clients, members.sum(), p=odds)
    return [np.flatnonzero(owners == client) for client in np.unique(owners)]


def average(models: list[Weights], shares: list[npt.NDArray[np.intp]]) -> Weights:
    """Gives the mean of whole models, weighted by the sizes of their shares."""
    sizes = [len(share) for share in shares]
    return {
        name: np.average([model[name] for model in models], 0, sizes).astype(np.float32)
        for name in models[0]
    }
