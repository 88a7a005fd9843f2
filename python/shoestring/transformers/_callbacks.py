"""Following a Trainer's loop."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from shoestring.torch._attached.patching import precede, setting, surround
from shoestring.torch._attached.rank_files import FOLDER, SavedRanks, save_rank
from shoestring.torch._attached.run import Run
from shoestring.torch._memory.fit import fitted

_OWN_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # TRL's default


def install(trainer: Trainer, run: Run | None, activation_budget: int | None) -> None:
    """Calls are watched too, as no callback learns a checkpoint's folder or precedes `evaluate`."""
    loop = ShoestringCallback(trainer, run, activation_budget)
    trainer.add_callback(loop)
    surround(trainer, "train", loop.training)
    surround(trainer, "create_optimizer", loop.creating_optimizer)
    surround(trainer, "save_model", loop.saving_model)
    if run:
        precede(trainer, "evaluate", run.finish)
        precede(trainer, "predict", run.finish)
        trainer.callback_handler.callbacks.insert(0, ShoestringLogCallback(run))


class ShoestringLogCallback(TrainerCallback):
    """Comes before the callbacks that report the logs."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_log(self, _args: Any, state: Any, _control: Any, logs: Any, **_: Any) -> None:
        """Leaves the logs of an evaluation alone, which are its result too."""
        if "loss" in logs or "train_loss" in logs:
            figures = self._run.figures()
            logs.update(figures)
            state.log_history[-1].update(figures)


class ShoestringCallback(TrainerCallback):
    """Comes after the callbacks that ask for an evaluation, a checkpoint or the end."""

    def __init__(self, trainer: Trainer, run: Run | None, activation_budget: int | None) -> None:
        self._trainer, self._run, self._activation_budget = trainer, run, activation_budget
        self._saved: SavedRanks | None = None
        self._undo = ExitStack()

    @contextmanager
    def training(self, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        """Surrounds `train`."""
        trainer, checkpoint = self._trainer, resume_from_checkpoint
        if checkpoint is True and Path(trainer.args.output_dir).is_dir():
            checkpoint = get_last_checkpoint(trainer.args.output_dir)
        is_resumed = isinstance(checkpoint, str | os.PathLike)
        self._saved = SavedRanks(Path(checkpoint, FOLDER)) if is_resumed else None
        trainer.callback_handler.callbacks.sort(key=lambda callback: callback is self)
        with self._undo, ExitStack() as restore:
            for name in _OWN_CHECKPOINTING if self._activation_budget is not None else ():
                if getattr(trainer.args, name, False):
                    restore.enter_context(setting(trainer.args, name, False))
            yield

    @contextmanager
    def creating_optimizer(self, *_: Any, **__: Any) -> Iterator[None]:
        """Surrounds `create_optimizer`, after which Trainer loads the first rank's state."""
        yield
        if self._saved:
            self._undo.enter_context(self._saved.lending_blocks(self._trainer.optimizer))

    @contextmanager
    def saving_model(
        self, output_dir: str | None = None, _internal_call: bool = False
    ) -> Iterator[None]:
        """Surrounds `save_model`. A checkpoint begins with that, and ends by deleting old ones."""
        yield
        trainer = self._trainer
        # A checkpoint on a signal is made by each rank alone, and without `should_save`.
        is_checkpoint = _internal_call and trainer.control.should_save
        if is_checkpoint and output_dir and not trainer.args.save_only_model:
            save_rank(Path(output_dir, FOLDER), self._run, trainer.optimizer)
            trainer.accelerator.wait_for_everyone()

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        """Trainer has prepared the model, and loaded its own part of a checkpoint."""
        trainer, run = self._trainer, self._run
        saved, self._saved = self._saved, None
        self._undo.close()  # `auto_find_batch_size` may begin again.
        if self._activation_budget is not None:
            is_on = any(
                getattr(m, "gradient_checkpointing", False) for m in trainer.model.modules()
            )
            if is_on and hasattr(trainer.model, "gradient_checkpointing_disable"):
                trainer.model.gradient_checkpointing_disable()
            self._undo.enter_context(fitted(trainer.model, self._activation_budget))
        if run:
            self._undo.callback(run.stop)
            start = partial(saved.resume, run) if saved else run.start
            start(trainer.model_wrapped, trainer.optimizer, trainer.accelerator.scaler)
            if run.method and run.uses_sync:  # Counting tokens together would wait for the link.
                self._undo.enter_context(setting(args, "average_tokens_across_devices", False))

    def on_step_end(self, _args: Any, _state: Any, control: Any, **_: Any) -> None:
        """Joins the ranks before Trainer saves or stops."""
        if self._run and (control.should_save or control.should_training_stop):
            self._run.finish()

    on_log = on_step_end  # Another callback may have answered the logs.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The last epoch may end short of the planned steps."""
        if self._run and (state.epoch or 0) > state.num_train_epochs - 1:
            self._run.finish()
        self.on_step_end(args, state, control)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Leaves the model and the optimizer as they were."""
        if self._run:
            self._run.finish()
        self._undo.close()
