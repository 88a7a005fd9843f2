"""CE-FedAvg beside FedAvg, compressed FedAvg and shoestring's own codec.

CE-FedAvg (Mills, Hu and Min, 2020) trains with Adam, and averages its moments along with the
weights. Weight differences are sparsified and quantized, and the moments go at the same indices.
Here ten clients hold two classes of Fashion-MNIST each, and half of them train in each round.

    .venv/bin/python examples/ce_fedavg.py
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import shoestring
from shoestring._demo import fashion_mnist, network
from shoestring._demo.fashion_mnist import Examples

CLIENTS, CHOSEN, BATCH = 10, 5, 20
SGD_RATE, ADAM_RATE, BETAS = 0.2, 0.001, (0.9, 0.999)
DROPPED = 0.6

# Weights are "w.NAME". Adam adds its moments "m.NAME" and "v.NAME", and its step count "t".
State = dict[str, npt.NDArray[Any]]

SPARSIFIED = f"topk(drop={DROPPED}, matrices)+signsplit8"
AT_THE_WEIGHTS = "like(w.*)+exp8"
CE_FEDAVG = shoestring.ByName(
    {"w.*": SPARSIFIED, "m.*": AT_THE_WEIGHTS, "v.*": AT_THE_WEIGHTS, "t": "lossless"}
)


class Method(NamedTuple):
    """How clients train, and the arguments with which they pack."""

    uses_adam: bool
    options: dict[str, Any]
    has_feedback: bool = False


METHODS = {
    "FedAvg": Method(False, {"policy": "raw"}),
    "compressed FedAvg": Method(False, {"policy": SPARSIFIED}),
    "CE-FedAvg": Method(True, {"policy": CE_FEDAVG}),
    "FedAvg, auto at 100x": Method(False, {"ratio": 100}, has_feedback=True),
}


def federate(
    method: Method, train: Examples, test: Examples, seed: int
) -> Iterator[tuple[float, int]]:
    """Gives the test accuracy after each round, and the bytes that were uploaded in it."""
    random = np.random.default_rng(seed)
    shards = np.argsort(train.labels, kind="stable").reshape(2 * CLIENTS, -1)
    shares = random.permutation(shards).reshape(CLIENTS, -1)
    weights = network.initialise([784, 200, 200, 10], random)
    state: State = {f"w.{name}": array for name, array in weights.items()}
    if method.uses_adam:
        state |= {f"{k}.{name}": np.zeros_like(x) for k in "mv" for name, x in weights.items()}
        state["t"] = np.array(0)
    senders = [shoestring.Sender(**method.options) for _ in shares]

    while True:
        total = shoestring.Aggregator(base=state)
        uploaded = 0
        for client in random.choice(CLIENTS, CHOSEN, replace=False):
            local = train_one_epoch(state, train, random.permutation(shares[client]))
            if method.has_feedback:
                packet = senders[client].pack(local, base=state)
            else:
                packet = shoestring.pack(local, base=state, **method.options)
            total.add(packet, weight=len(shares[client]))
            uploaded += len(packet)
        state = total.finish()
        yield (
            float(np.mean(network.predict(weights_of(state), test.images) == test.labels)),
            uploaded,
        )


def weights_of(state: State) -> network.Weights:
    """Views the weights by the network's own names."""
    return {name[2:]: array for name, array in state.items() if name.startswith("w.")}


def train_one_epoch(state: State, train: Examples, order: npt.NDArray[np.intp]) -> State:
    """Gives a copy of the state after a client's steps."""
    local = {name: array.copy() for name, array in state.items()}
    weights = weights_of(local)
    for batch in order.reshape(-1, BATCH):
        images, labels = train.images[batch], train.labels[batch]
        if "t" in local:
            take_adam_step(local, network.gradients(weights, images, labels))
        else:
            network.descend(weights, images, labels, SGD_RATE)
    return local


def take_adam_step(state: State, gradients: network.Weights) -> None:
    """Works in place."""
    state["t"] += 1
    first, second = BETAS
    rate = ADAM_RATE * (1 - second ** int(state["t"])) ** 0.5 / (1 - first ** int(state["t"]))
    for name, gradient in gradients.items():
        m, v = state[f"m.{name}"], state[f"v.{name}"]
        m += (1 - first) * (gradient - m)
        v += (1 - second) * (gradient * gradient - v)
        state[f"w.{name}"] -= rate * m / (np.sqrt(v) + 1e-8)


def main() -> None:
    """Prints the rounds and the bytes that each method takes to each target, for each seed."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--targets", nargs="+", type=float, default=[0.6, 0.7], help="test accuracies"
    )
    parser.add_argument("--rounds", type=int, default=100, help="the most to run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    flags = parser.parse_args()
    train, test = fashion_mnist.load(fashion_mnist.find(announce=print))

    print("| Method | Seed | Target | Rounds | MB uploaded |\n|---|---|---|---|---|")
    for name, method in METHODS.items():
        for seed in flags.seeds:
            targets, uploaded = sorted(flags.targets), 0
            for number, (accuracy, nbytes) in enumerate(
                federate(method, train, test, seed), start=1
            ):
                uploaded += nbytes
                while targets and (accuracy >= targets[0] or number >= flags.rounds):
                    over = "" if accuracy >= targets[0] else "over "
                    cells = f"{targets.pop(0):.0%} | {over}{number} | {over}{uploaded / 1e6:.2f}"
                    print(f"| {name} | {seed} | {cells} |", flush=True)
                if not targets:
                    break


if __name__ == "__main__":
    main()
