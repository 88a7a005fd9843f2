"""Updates of the demo's perceptron, which need no torch."""

import numpy as np

from shoestring._demo import fashion_mnist, federated, network
from shoestring._demo.network import Weights


def mlp() -> tuple[Weights, Weights]:
    """Gives one client's update in round 10 of the demo."""
    examples, _ = fashion_mnist.load(fashion_mnist.find(announce=print))
    random = np.random.default_rng(0)
    shares = federated.split(examples.labels, random)
    old = model = network.initialise(federated.WIDTHS, random)
    for _ in range(10):
        trained = [federated.train_locally(model, examples, share, random) for share in shares]
        old, model = model, federated.average(trained, shares)
    return trained[0], old


def wide_mlp() -> tuple[Weights, Weights]:
    """Gives the third round of the demo's local training, on a perceptron of 74 MB."""
    examples, _ = fashion_mnist.load(fashion_mnist.find(announce=print))
    random = np.random.default_rng(0)
    everything = np.arange(len(examples.labels))
    old = new = network.initialise([784, *[2048] * 5, 10], random)
    for _ in range(3):
        old, new = new, federated.train_locally(new, examples, everything, random)
    return new, old
