"""Training under Lightning on a byte budget, from one line."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from shoestring import Error, Unsupported
from shoestring.torch._attached.attachment import Attachment
from shoestring.torch._attached.patching import claim, setting, surround
from shoestring.torch._attached.rank_files import FOLDER, SavedRanks, save_rank
from shoestring.torch._attached.run import Run, is_distributed
from shoestring.torch._sync.overlapped.steps import SCALES_ITSELF

__all__ = ["attach"]


def attach(trainer: Trainer, *, ratio: float | None = None, link: str | None = None) -> Attachment:
    """Has the ranks of a Lightning Trainer exchange packets, in place of DDP's all-reduce.

    Call it before `trainer.fit()`. What Lightning validates and saves is then the ranks' common
    model, and its loggers get shoestring's figures. Beside each checkpoint, a folder with the
    suffix ".shoestring" holds every rank's state.

    Args:
        trainer: A `lightning.Trainer` with a DDP strategy, or with one device.
        ratio: How many times fewer bytes a rank sends for each step. It picks the method.
        link: A rank's bandwidth, like "50Mbit", in place of `ratio`.

    Returns:
        An object that has the figures, and can give the ranks one model at other times.

    Raises:
        Error: An argument makes no sense.
        Unsupported: The strategy is another. `fit` raises it for manual optimization, and for
            checkpoints that are not on a file system.

    Examples:
        >>> import lightning, shoestring.lightning
        >>> trainer = lightning.Trainer(accelerator="cpu", logger=False)
        >>> attachment = shoestring.lightning.attach(trainer, ratio=300)
    """
    if not isinstance(trainer, Trainer):
        raise Error(f"expected a lightning.Trainer, not {type(trainer)}")
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy | SingleDeviceStrategy) or hasattr(strategy, "config"):
        raise Unsupported(f'{type(strategy).__name__} is not supported; use strategy="ddp"')
    run = Run(ratio, link)
    with claim(trainer):
        trainer.callbacks.insert(0, ShoestringCallback(run))
    if isinstance(strategy, DDPStrategy):  # `Run` sends only the tensors that differ.
        strategy._ddp_kwargs["init_sync"] = False
    return Attachment(run)


class ShoestringCallback(Callback):
    """Does nothing before `setup`, so that a spawning strategy can pickle it."""

    def __init__(self, run: Run) -> None:
        self._run, self._undo, self._is_set_up = run, ExitStack(), False
        self._saved: SavedRanks | None = None

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        """No callback is told where a checkpoint goes, so the strategy is watched."""
        if not self._is_set_up:
            self._trainer, self._is_set_up = trainer, True
            surround(trainer.strategy, "save_checkpoint", self._saving)
            surround(trainer.strategy, "remove_checkpoint", self._removing)

    def on_load_checkpoint(self, trainer: Any, *_: Any) -> None:
        """Reads this rank's state, if training resumes."""
        if trainer.state.fn == "fit":
            self._saved = SavedRanks(_folder_of(trainer.ckpt_path))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Lightning has made the optimizer, and is about to load the first rank's state."""
        if is_distributed():
            _check_fit(trainer, module, self._run)
        if self._saved:
            self._undo.enter_context(self._saved.lending_blocks(trainer.optimizers[0]))

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        """Lightning has loaded its own part of a checkpoint."""
        self._undo.close()
        self._undo.callback(self._run.stop)
        optimizer, scaler = trainer.optimizers[0], getattr(trainer.precision_plugin, "scaler", None)
        is_fused = getattr(optimizer, SCALES_ITSELF, False)
        saved, self._saved = self._saved, None
        start = partial(saved.resume, self._run) if saved else self._run.start
        start(trainer.strategy.model, optimizer, scaler)
        if getattr(optimizer, SCALES_ITSELF, False) != is_fused:
            self._undo.enter_context(_fused_only_to(scaler, optimizer))

    def on_train_batch_end(self, _trainer: Any, module: Any, *_: Any) -> None:
        """Lightning passes the figures on at its own interval."""
        figures = {name: float(value) for name, value in self._run.figures().items()}
        module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    def on_validation_start(self, *_: Any) -> None:
        """Gives all ranks one model."""
        self._run.finish()

    def on_save_checkpoint(self, *_: Any) -> None:
        """The checkpoint's state dict shares the model's memory, so it gets that model too."""
        self._run.finish()

    def on_train_end(self, *_: Any) -> None:
        """Gives all ranks one model."""
        self._run.finish()

    def on_exception(self, *_: Any) -> None:
        """The other ranks may be anywhere, so no later checkpoint waits for them."""
        self._undo.close()

    def teardown(self, *_: Any, **__: Any) -> None:
        """Leaves the optimizer as it was."""
        self._undo.close()

    @contextmanager
    def _saving(
        self, checkpoint: Mapping[str, Any], filepath: Any, *_: Any, **__: Any
    ) -> Iterator[None]:
        if checkpoint.get("optimizer_states"):
            save_rank(_folder_of(filepath), self._run, self._trainer.optimizers[0])
        yield

    @contextmanager
    def _removing(self, filepath: Any) -> Iterator[None]:
        yield
        if self._trainer.local_rank == 0:
            shutil.rmtree(f"{filepath}.{FOLDER}", ignore_errors=True)


def _check_fit(trainer: Any, module: Any, run: Run) -> None:
    if not module.automatic_optimization or len(trainer.optimizers) != 1:
        raise Unsupported("under manual optimization, make a shoestring.torch.Sync yourself")
    for callback in trainer.checkpoint_callbacks:
        _folder_of(getattr(callback, "dirpath", None) or trainer.default_root_dir)
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    if run.uses_sync and "WeightAveraging" in kinds:
        raise Unsupported(
            "WeightAveraging would give each rank a model of its own; use a ratio of up to 100, "
            "at which the ranks have one model after each step"
        )


@contextmanager
def _fused_only_to(scaler: Any, optimizer: Any) -> Iterator[None]:
    """Sync has a GradScaler take the optimizer for a fused one, which Lightning would not clip."""
    with ExitStack() as undo:
        undo.enter_context(setting(optimizer, SCALES_ITSELF, False))
        if scaler:
            as_fused = setting(optimizer, SCALES_ITSELF, True)
            undo.enter_context(setting(scaler, "step", as_fused(scaler.step)))
        yield


def _folder_of(checkpoint: Any) -> Path:
    """A link to a checkpoint has the folder of its target."""
    if "://" in str(checkpoint) and is_distributed():
        raise Unsupported(
            f"each rank writes a file of its own, so {checkpoint} must be a local path"
        )
    return Path(f"{Path(checkpoint).resolve()}.{FOLDER}")
