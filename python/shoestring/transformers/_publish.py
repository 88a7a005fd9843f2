"""Weight sync from a Trainer."""

import os
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from shoestring import Error, Publisher, Unsupported
from shoestring._arguments import count
from shoestring._store.files import Location
from shoestring._views import is_sharded


class Publish(TrainerCallback):
    """A callback that publishes the first rank's weights, for workers to follow.

    It publishes the model that training begins with, and the one that it ends with. Each version
    has Trainer's step.

    Args:
        to: A store, for workers that have a `shoestring.Subscriber`. Or a function that is your
            transport: it is called on the first rank with a full copy, and then with each patch.
        steps: The number of optimizer steps between two patches.
        **options: For the `shoestring.Publisher`, such as `dtype` or `ratio`. By default patches
            are exact.

    Attributes:
        publisher: That Publisher, for a worker that must `catch_up`. It is None on other ranks, and
            before training begins.

    Examples:
        >>> import shoestring.transformers, torch, transformers
        >>> arguments = transformers.TrainingArguments("run", use_cpu=True)
        >>> trainer = transformers.Trainer(torch.nn.Linear(400, 400), arguments)
        >>> publish = shoestring.transformers.Publish("weights", steps=10, dtype=torch.bfloat16)
        >>> trainer.add_callback(publish)
    """

    publisher: Publisher | None

    def __init__(
        self, to: Location | Callable[[bytes], object], steps: int = 1, **options: Any
    ) -> None:
        self._to, self._steps, self._options = to, count("steps", steps), options
        if not (callable(to) or isinstance(to, str | os.PathLike)) or self._steps < 1:
            raise Error("to must be a store or a function, and steps at least 1")
        # So that every rank refuses a bad option, and at once.
        Publisher({}, **{key: options[key] for key in options.keys() - {"uncast", "copy_every"}})
        self.publisher = None

    def on_train_begin(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Publishes the first model."""
        if any(map(is_sharded, model.parameters())):
            raise Unsupported("the model is sharded; publish shoestring.own_shards on each rank")
        if not state.is_world_process_zero:
            return
        if callable(self._to):
            self.publisher = Publisher(model, **self._options)
            self._to(*self.publisher.catch_up(None))
        else:
            self.publisher = Publisher(model, store=self._to, **self._options)
            self._publish(model, state.global_step)  # The store may be at another step.

    def on_step_end(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Publishes a patch, if one is due."""
        if state.global_step % self._steps == 0:
            self._publish(model, state.global_step)

    def on_train_end(self, _args: Any, state: Any, _control: Any, model: Any, **_: Any) -> None:
        """Publishes the last patch."""
        if self.publisher:
            self._publish(model, state.global_step)
            self.publisher.close()

    def _publish(self, model: Any, step: int) -> None:
        if self.publisher:
            patch = self.publisher.publish(model, step=step)
            if callable(self._to):
                self._to(patch)
