"""Trains on Fashion-MNIST at one ratio after another, to show where a ratio becomes too high.

python examples/sweep_ratios.py federated
python examples/sweep_ratios.py sync
torchrun --nproc-per-node 2 examples/sweep_ratios.py ddp
torchrun --nproc-per-node 2 examples/sweep_ratios.py diloco
"""

import copy
import sys
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist

import pictures
import shoestring
import shoestring.torch
from shoestring._demo import fashion_mnist, federated, network

STEPS, LAST_STEPS = 400, 100


def federate(ratio: float | None) -> str:
    """Runs the demo's task with the ratio in both directions, and scores the last five rounds."""
    examples, test = fashion_mnist.load(fashion_mnist.find(print))
    random = np.random.default_rng(0)
    shares = federated.split(examples.labels, random)
    senders = [shoestring.Sender(ratio=ratio) for _ in shares]
    replica = network.initialise(federated.WIDTHS, random)
    publisher = shoestring.Publisher(replica, ratio=ratio, error_feedback=True)
    rounds = []
    for _ in range(30):
        total = shoestring.Aggregator(base=replica)
        for sender, share in zip(senders, shares, strict=True):
            trained = federated.train_locally(replica, examples, share, random)
            total.add(sender.pack(trained, base=replica), weight=len(share))
        publisher.publish(total.finish())
        replica = publisher.replica
        accuracy = np.mean(network.predict(replica, test.images) == test.labels)
        rounds.append((accuracy, fmean(sender.error for sender in senders), publisher.error))
    accuracy, up, down = np.mean(rounds[-5:], axis=0)
    return f"accuracy {accuracy:.2%}, Sender.error {up:.2f}, Publisher.error {down:.2f}"


def sync_weights(ratio: float | None) -> str:
    """Publishes every tenth step to a worker, and scores the last ten patches.

    The lag is the worker's distance from the trainer, over the trainer's move between two patches.
    """
    model = pictures.make_model()
    worker = copy.deepcopy(model)
    publisher = shoestring.Publisher(model.state_dict(), ratio=ratio)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    before, patches = _flat(model), []
    for step, loss in enumerate(pictures.losses(model, STEPS, seed=0), start=1):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            shoestring.apply(publisher.publish(model.state_dict()), worker)
            now = _flat(model)
            lag = float((now - _flat(worker)).norm() / (now - before).norm())
            patches.append((publisher.error, lag))
            before = now
    error, lag = np.mean(patches[-10:], axis=0)
    return f"Publisher.error {error:.2f}, lag {lag:.1f}"


def _flat(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def train_on_ranks(ratio: float | None, *, is_diloco: bool) -> str:
    """Gives this rank's mean loss on its last batches. With no ratio, DiLoCo is given 1."""
    model, diloco = pictures.make_model(), None
    if is_diloco:
        diloco = shoestring.torch.DiLoCo(
            model, 20, ratio=ratio or 1, outer_lr=1.0, outer_momentum=0.5
        )
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
        if ratio:
            shoestring.torch.compress_gradients(model, ratio=ratio)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    for loss in pictures.losses(model, STEPS, seed=dist.get_rank()):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if diloco:
            diloco.step()
        losses.append(loss.item())
    return f"loss {fmean(losses[-LAST_STEPS:]):.3f}"


def main(job: str) -> None:
    """Prints a line for each ratio."""
    if job in ("ddp", "diloco"):
        dist.init_process_group("gloo")
    for ratio in (None, 30, 100, 300, 1000, 2000):
        if dist.is_initialized():
            result = train_on_ranks(ratio, is_diloco=job == "diloco")
        else:
            result = {"federated": federate, "sync": sync_weights}[job](ratio)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"ratio {ratio}: {result}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:] not in (["federated"], ["sync"], ["ddp"], ["diloco"]):
        sys.exit(__doc__)
    main(sys.argv[1])
