"""Weight sync from a Trainer."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from shoestring import Error, Publisher, Unsupported
from shoestring._arguments import count
from shoestring._views import is_sharded


class Publish(TrainerCallback):
    """A callback that turns the first rank's weights into patches, for workers to `apply`.

    When training begins, it sends a full copy. The last patch leads to the model that Trainer ends
    with. Each patch has Trainer's step as its extra "step".

    Args:
        send: Is called with each packet, on the first rank. It is your transport.
        steps: The number of optimizer steps between two patches.
        **options: For the `shoestring.Publisher`, such as `ratio`. By default patches are exact.

    Attributes:
        publisher: That Publisher, for a worker that must `catch_up`. It is None on other ranks, and
            before training begins.

    Examples:
        >>> import shoestring.transformers, torch, transformers
        >>> arguments, packets = transformers.TrainingArguments("run", use_cpu=True), []
        >>> trainer = transformers.Trainer(torch.nn.Linear(400, 400), arguments)
        >>> trainer.add_callback(shoestring.transformers.Publish(packets.append, steps=10))
    """

    publisher: Publisher | None

    def __init__(self, send: Callable[[bytes], object], steps: int = 1, **options: Any) -> None:
        self._send, self._steps, self._options = send, count("steps", steps), options
        if not callable(send) or self._steps < 1:
            raise Error("send must be a function, and steps at least 1")
        Publisher({}, **options)  # so that every rank refuses a bad option, and at once
        self.publisher = None

    def on_train_begin(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Sends a full copy."""
        if any(map(is_sharded, model.parameters())):
            raise Unsupported("the model is sharded; publish shoestring.own_shards on each rank")
        if state.is_world_process_zero:
            self.publisher = Publisher(model.state_dict(), **self._options)
            for packet in self.publisher.catch_up(None):
                self._send(packet)

    def on_step_end(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Sends a patch, if one is due."""
        if state.global_step % self._steps == 0:
            self._publish(model, state.global_step)

    def on_train_end(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Sends the last patch."""
        self._publish(model, state.global_step)

    def _publish(self, model: Any, step: int) -> None:
        if self.publisher:
            self._send(self.publisher.publish(model.state_dict(), extras={"step": step}))
