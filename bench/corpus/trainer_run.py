"""A fine-tune of distilgpt2 by Hugging Face's Trainer, with the checkpoints that it saves."""

import tempfile
from pathlib import Path

import torch
import transformers

from corpus import training

_NAME = "distilbert/distilgpt2"
_INTERVAL = 100  # steps between checkpoints, and from the last of them to the end of the run
_LENGTH = 128
_HELD_OUT = 64  # stretches of that many tokens

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def checkpoints(folder: Path) -> tuple[Path, Path]:
    """Gives the folders of steps 200 and 100, and trains only if they are not there yet."""
    new, old = (folder / f"checkpoint-{count * _INTERVAL}" for count in (2, 1))
    if not (new / "trainer_state.json").exists():
        trainer = _trainer(folder, saves=True)
        trainer.add_callback(_StopAt(2 * _INTERVAL))
        trainer.train()
    return new, old


def loss_after_resuming(checkpoint: Path) -> float:
    """Trains from step 200 to step 300, and gives the loss on text that the run never sees."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(Path(folder), saves=False)
        trainer.train(resume_from_checkpoint=str(checkpoint))
        return float(trainer.evaluate()["eval_loss"])


class _StopAt(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(
        self,
        _arguments: transformers.TrainingArguments,
        state: transformers.TrainerState,
        control: transformers.TrainerControl,
        **_others: object,
    ) -> None:
        control.should_training_stop = state.global_step >= self._step


def _trainer(folder: Path, *, saves: bool) -> transformers.Trainer:
    training.begin()
    return trainer_of(
        pretrained(),
        folder,
        max_steps=3 * _INTERVAL,
        lr_scheduler_type="constant",
        save_strategy="steps" if saves else "no",
        save_steps=_INTERVAL,
    )


def pretrained() -> torch.nn.Module:
    """Loads distilgpt2 from the hub."""
    return transformers.AutoModelForCausalLM.from_pretrained(_NAME, use_kernels=False)


def trainer_of(model: torch.nn.Module, folder: Path, **settings: object) -> transformers.Trainer:
    """Takes further `TrainingArguments`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME)
    stretches = torch.tensor(tokenizer.encode(training.TEXT)).split(_LENGTH)[:-1]
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in stretches]
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True, **settings
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples[:-_HELD_OUT],
        eval_dataset=examples[-_HELD_OUT:],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
