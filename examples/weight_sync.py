"""Reinforcement learning with two worker processes, which get the weights through a store.

A small policy learns to continue a sequence of digits by counting up. The workers sample from it in
bfloat16, and the trainer learns from their rewards in float32. One worker patches its model in
place. The other stands for an inference engine, and has the policy's first two matrices fused.

    .venv/bin/python examples/weight_sync.py [STORE]
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

import torch
from torch import nn
from torch.nn.functional import linear, one_hot, silu

import shoestring

DIGITS, WIDTH, BATCH, STEPS = 10, 4096, 128, 40


def encode(digits: torch.Tensor) -> torch.Tensor:
    """Gives the policy's inputs."""
    return 8 * one_hot(digits, DIGITS)


class Policy(nn.Module):  # type: ignore[misc]
    """Gives the logits of the digit that follows each one."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(DIGITS, WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(WIDTH, DIGITS, bias=False)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        """Takes a vector of digits."""
        inputs = encode(digits).to(self.down.weight.dtype)
        return self.down(silu(self.gate(inputs)) * self.up(inputs))


class Engine:
    """The same policy, in a layout of its own."""

    def __init__(self) -> None:
        self._gate_up = torch.empty(2 * WIDTH, DIGITS, dtype=torch.bfloat16)
        self._down = torch.empty(DIGITS, WIDTH, dtype=torch.bfloat16)

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Takes them under the trainer's names."""
        gate, up = self._gate_up.chunk(2)
        for name, tensor in tensors:
            {"gate.weight": gate, "up.weight": up, "down.weight": self._down}[name].copy_(tensor)

    def __call__(self, digits: torch.Tensor) -> torch.Tensor:
        """As the policy."""
        gate, up = linear(encode(digits).bfloat16(), self._gate_up).chunk(2, dim=-1)
        return linear(silu(gate) * up, self._down)


def work(number: int, store: str, trainer: Connection) -> None:
    """Sends one batch of rollouts for each step's weights."""
    torch.manual_seed(number)
    torch.set_num_threads(1)
    policy, engine = Policy().bfloat16(), Engine()
    subscriber = shoestring.Subscriber(store, framework="torch", model=policy if number else None)
    act: Callable[[torch.Tensor], torch.Tensor] = policy if number else engine
    for step in range(STEPS):
        update = subscriber.wait(step, timeout=120)
        if number:
            update.apply()
        else:
            engine.load_weights(update.tensors())
        digits = torch.randint(DIGITS, (BATCH,))
        with torch.no_grad():
            answers = torch.multinomial(act(digits).float().softmax(-1), 1)[:, 0]
        rewards = (answers == (digits + 1) % DIGITS).float()
        trainer.send([x.tolist() for x in (digits, answers, rewards)])


def train(store: str) -> None:
    """Runs REINFORCE, with the mean reward as its baseline."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = Policy()
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4)
    publisher = shoestring.Publisher(policy, store=store, dtype=torch.bfloat16)
    publisher.publish(policy, step=0)  # The store may hold an earlier run.

    context, links = multiprocessing.get_context("spawn"), []
    for number in range(2):
        own_end, workers_end = context.Pipe(duplex=False)
        context.Process(target=work, args=(number, store, workers_end), daemon=True).start()
        workers_end.close()  # so that the trainer notices if the worker dies
        links.append(own_end)

    for step in range(1, STEPS + 1):
        batches = [link.recv() for link in links]
        digits, answers, rewards = (torch.tensor(x).flatten() for x in zip(*batches, strict=True))
        chosen = policy(digits).log_softmax(-1).gather(1, answers[:, None])[:, 0]
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * chosen).mean().backward()
        optimizer.step()
        patch = publisher.publish(policy, step=step)
        if step % 10 == 0 or step == 1:
            each = " and ".join(f"{sum(own) / BATCH:.2f}" for *_, own in batches)
            print(f"step {step}: rewards of {each}, and a patch of {len(patch):,} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(sys.argv[1] if len(sys.argv) > 1 else folder)
