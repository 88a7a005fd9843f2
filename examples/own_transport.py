"""A trainer keeps three worker processes on its latest weights, bit for bit.

The trainer works in float32 and publishes bfloat16, as in reinforcement learning. Each worker
patches its own copy in place. The link to one of them loses some patches and repeats another: that
worker notices, says what it holds, and is sent what it lacks.

    .venv/bin/python examples/own_transport.py
"""

import multiprocessing
from multiprocessing.connection import Connection

import ml_dtypes
import numpy as np

import shoestring
from shoestring._demo import network

WORKERS, STEPS, RATE = 3, 12, 1e-4
UNLUCKY = 2
COPIES = {4: 0, 5: 0, 6: 0, 9: 2}  # how many of each step's patch reach the unlucky worker


def work(trainer: Connection) -> None:
    """Takes patches until the trainer sends None, and answers each with a fingerprint."""
    weights = shoestring.unpack(trainer.recv())
    while (patch := trainer.recv()) is not None:
        try:
            shoestring.apply(patch, weights)
        except shoestring.WrongBase:  # Nothing has changed, so the weights are stale but whole.
            trainer.send(("stale", shoestring.fingerprint(weights)))
            for packet in trainer.recv():
                shoestring.apply(packet, weights)
        trainer.send(("done", shoestring.fingerprint(weights)))


def deliver(patch: bytes, worker: Connection, publisher: shoestring.Publisher) -> str:
    """Sends a patch, and anything else that the worker turns out to need. Says what that was."""
    worker.send(patch)
    status, fingerprint = worker.recv()
    story = ""
    if status == "stale":
        packets = publisher.catch_up(fingerprint)
        story = f"refused it, and was sent {len(packets)} to catch up"
        worker.send(packets)
        status, fingerprint = worker.recv()
    if fingerprint != publisher.fingerprint:
        raise SystemExit("a worker's weights are not the replica's")
    return story


def narrowed(weights: network.Weights) -> network.Weights:
    """Gives the weights as the workers run them."""
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in weights.items()}


def main() -> None:
    """Trains on a made-up task, and prints what each step's patch took."""
    random = np.random.default_rng(0)
    weights = network.initialise([784, 1024, 1024, 10], random)
    teacher = random.standard_normal((784, 10), np.float32)
    publisher = shoestring.Publisher(narrowed(weights))

    context = multiprocessing.get_context("spawn")
    links = [context.Pipe() for _ in range(WORKERS)]
    processes = [context.Process(target=work, args=(end,), daemon=True) for _, end in links]
    (full_copy,) = publisher.catch_up(None)
    for process, (worker, _) in zip(processes, links, strict=True):
        process.start()
        worker.send(full_copy)
    print(f"Each worker starts from a full copy of {len(full_copy):,} bytes.")

    for step in range(1, STEPS + 1):
        inputs = random.standard_normal((64, 784), np.float32)
        network.descend(weights, inputs, (inputs @ teacher).argmax(1).astype(np.uint8), RATE)
        patch = publisher.publish(narrowed(weights), extras={"step": step})
        print(f"step {step}: a patch of {len(patch):,} bytes")
        for number, (worker, _) in enumerate(links):
            copies = COPIES.get(step, 1) if number == UNLUCKY else 1
            stories = [deliver(patch, worker, publisher) for _ in range(copies)] or ["missed it"]
            if any(stories):
                print(f"  worker {number} {'got it twice, ' * (copies > 1)}{stories[-1]}")

    for process, (worker, _) in zip(processes, links, strict=True):
        worker.send(None)
        process.join()
    print(f"All {WORKERS} workers hold the replica, whose fingerprint is {publisher.fingerprint}.")


if __name__ == "__main__":
    main()
