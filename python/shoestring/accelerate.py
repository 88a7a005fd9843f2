"""Training under Accelerate on a byte budget, from one line."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from shoestring import Error
from shoestring.torch._attached.attachment import Attachment
from shoestring.torch._attached.patching import claim, precede, release, setting, surround
from shoestring.torch._attached.plugins import check_plugins
from shoestring.torch._attached.rank_files import FOLDER, SavedRanks, save_rank
from shoestring.torch._attached.roll_call import RollCall
from shoestring.torch._attached.run import Run, unwrapped

__all__ = ["attach"]


def attach(
    accelerator: Accelerator,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    ratio: float | None = None,
    link: str | None = None,
) -> Attachment:
    """Has the ranks exchange packets, in place of Accelerate's all-reduce.

    Call it on every rank, right after `prepare`. Your loop stays as it is. `save_state` and
    `load_state` then cover every rank's state, and `log` adds shoestring's figures to yours.

    The ranks get one model in `wait_for_everyone`, `save_state`, `save_model` and `end_training`,
    and when an evaluation begins on a prepared data loader. So all ranks must do those.

    Args:
        accelerator: Your `Accelerator`.
        model: The model, as `prepare` has returned it.
        optimizer: The optimizer, as `prepare` has returned it.
        ratio: How many times fewer bytes a rank sends for each step. It picks the method.
        link: A rank's bandwidth, like "50Mbit", in place of `ratio`.

    Returns:
        An object that has the figures, and can give the ranks one model at other times.

    Raises:
        Error: An argument makes no sense, or the ranks differ in their models.
        Unsupported: The accelerator uses DeepSpeed, Megatron-LM, XLA or the first FSDP, or shards
            the model over all ranks.

    Examples:
        >>> import accelerate, shoestring.accelerate, torch
        >>> accelerator, model = accelerate.Accelerator(), torch.nn.Linear(400, 400)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> attachment = shoestring.accelerate.attach(accelerator, model, optimizer, ratio=300)
    """
    if not isinstance(accelerator, Accelerator):
        raise Error(f"expected an accelerate.Accelerator, not {type(accelerator).__name__}")
    if not (_is_prepared(model) and hasattr(optimizer, "accelerator_state")):
        raise Error("give the model and the optimizer that accelerator.prepare has returned")
    check_plugins(accelerator)
    run = Run(ratio, link)
    with claim(accelerator):
        run.start(model, optimizer, accelerator.scaler)
    _Hooks(accelerator, model, optimizer, run).install()
    return Attachment(run)


def _is_prepared(model: Any) -> bool:
    """The model from inside DDP is not. It would leave DDP sending its gradients."""
    return isinstance(model, torch.nn.Module) and (
        hasattr(model, "_is_accelerate_prepared") or unwrapped(model)[0] is not None
    )


class _Hooks:
    def __init__(
        self, accelerator: Accelerator, model: torch.nn.Module, optimizer: Any, run: Run
    ) -> None:
        self._accelerator, self._run, self._inner = accelerator, run, unwrapped(model)[1]
        self._prepared, self._optimizer = model, optimizer
        self._roll = RollCall() if run.method else None
        self._undo, self._after_loading, self._restart = ExitStack(), ExitStack(), ExitStack()

    def install(self) -> None:
        accelerator, undo = self._accelerator, self._undo
        undo.callback(release, accelerator)
        undo.callback(self._run.stop)
        undo.enter_context(self._restart)
        undo.callback(precede(accelerator, "free_memory", self._remove))
        undo.callback(surround(accelerator, "load_state", self._loading))
        undo.enter_context(accelerator.register_save_state_pre_hook(self._save))
        undo.enter_context(accelerator.register_load_state_pre_hook(self._read))
        if self._roll is None:
            return
        undo.callback(self._roll.close)
        undo.enter_context(setting(accelerator, "log", partial(self._log, accelerator.log)))
        calls: list[tuple[object, str, Callable[[], None]]] = [
            (accelerator, "backward", self._roll.go_on),
            (accelerator, "wait_for_everyone", self._meet),
            (accelerator, "end_training", self._meet),
            # Its hook for saving comes after FSDP's model has been written.
            (accelerator, "save_state", partial(self._join, "save_state")),
            (accelerator, "save_model", partial(self._join_weights, "save_model")),
            (accelerator.gradient_state, "_add_dataloader", self._begin_batches),
        ]
        for owner, name, call in calls:
            undo.callback(precede(owner, name, call))
        hook = _Uncopied(self._before_weights_load)
        undo.enter_context(self._inner.register_load_state_dict_pre_hook(hook))

    def _remove(self) -> None:
        self._join_weights("free_memory")
        self._undo.close()

    def _log(self, log: Any, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return log({**values, **self._run.figures()}, *args, **kwargs)

    def _meet(self) -> None:
        if self._roll:
            self._roll.go_on()
        self._run.finish()

    def _join(self, cause: str) -> None:
        if self._roll:
            self._roll.call(cause)
        self._run.finish()

    def _join_weights(self, cause: str) -> None:
        """Under the hook, the first rank has the common model by itself."""
        if self._run.uses_sync and self._run.is_apart():
            self._join(cause)

    def _begin_batches(self) -> None:
        if self._run.is_apart() and not (self._inner.training and torch.is_grad_enabled()):
            self._join("an evaluation")

    def _before_weights_load(self) -> None:
        """Sync would take the new weights for a step. So it starts anew, if training goes on."""
        self._join_weights("load_state_dict")
        self._restart.close()
        if self._run.uses_sync:
            hook = _Uncopied(self._restart_if_training)
            self._restart.enter_context(
                self._prepared.register_forward_pre_hook(hook, prepend=True)
            )

    def _restart_if_training(self) -> None:
        if torch.is_grad_enabled():
            self._restart.close()
            self._run.start(self._prepared, self._optimizer, self._accelerator.scaler)

    def _save(self, _models: object, _weights: object, folder: str) -> None:
        save_rank(Path(folder, FOLDER), self._run, self._optimizer)

    def _read(self, _models: object, folder: str) -> None:
        self._saved = SavedRanks(Path(folder, FOLDER))
        self._after_loading.enter_context(self._saved.lending_blocks(self._optimizer))

    @contextmanager
    def _loading(self, *_: object, **__: object) -> Iterator[None]:
        """Sync starts anew from the loaded model, since the checkpoint may have no state of it."""
        with self._after_loading:
            yield
        self._restart.close()
        if self._run.method:
            self._saved.resume(self._run, self._prepared, self._optimizer, self._accelerator.scaler)


class _Uncopied:
    """A module's hook that does nothing in a copy of the model."""

    def __init__(self, call: Any = None) -> None:
        self._call = call

    def __call__(self, *_: object) -> None:
        if self._call:
            torch.compiler.disable(self._call)()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Uncopied, ()
