"""Putting shoestring into a Trainer."""

from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs
from transformers import Trainer

from shoestring import Error
from shoestring._arguments import size
from shoestring.torch._attached.attachment import Attachment
from shoestring.torch._attached.patching import claim, setting, surround
from shoestring.torch._attached.plugins import check_plugins
from shoestring.torch._attached.run import Run, is_distributed
from shoestring.torch._shampoo.optimizer import Shampoo
from shoestring.transformers._callbacks import install


def attach(
    trainer: Trainer,
    *,
    ratio: float | None = None,
    link: str | None = None,
    activation_budget: int | str | None = None,
    shampoo_budget: int | str | None = None,
) -> Attachment:
    """Has a Trainer's ranks exchange packets in place of gradients, or keep to a memory budget.

    Call it on every rank, before `trainer.train()`. What Trainer evaluates and saves is then the
    ranks' common model, its checkpoints hold every rank's state, and its logs have shoestring's
    figures.

    Args:
        trainer: A `Trainer`, or one of a subclass such as TRL's `SFTTrainer`.
        ratio: How many times fewer bytes a rank sends for each step. It picks the method.
        link: A rank's bandwidth, like "50Mbit", in place of `ratio`. With neither, Trainer
            exchanges its gradients as usual.
        activation_budget: Keeps each step's activations within this many bytes, or like "2GB", as
            `shoestring.torch.fit_memory` does.
        shampoo_budget: Trains with `shoestring.torch.Shampoo`, whose state on one rank may take
            this many bytes. The learning rate and the weight decay are those of the arguments.

    Returns:
        An object that has the figures, and can give the ranks one model at other times.

    Raises:
        Error: An argument makes no sense, or none is given.
        Unsupported: The Trainer uses DeepSpeed, Megatron-LM, XLA or the first FSDP. `train` raises
            it if the model is sharded over all ranks.

    Examples:
        >>> import shoestring.transformers, torch, transformers
        >>> arguments = transformers.TrainingArguments("run", use_cpu=True)
        >>> trainer = transformers.Trainer(torch.nn.Linear(400, 400), arguments)
        >>> attachment = shoestring.transformers.attach(trainer, ratio=300)
    """
    if not isinstance(trainer, Trainer):
        raise Error(
            f"expected a transformers.Trainer, not {type(trainer).__name__}; shoestring.accelerate "
            "and shoestring.lightning have an attach too"
        )
    check_plugins(trainer.accelerator)
    is_for_memory = activation_budget is not None or shampoo_budget is not None
    has_wire = ratio is not None or link is not None or not is_for_memory
    # Under the hook, a Shampoo that is shared would send its updates whole.
    run = Run(ratio, link, needs_sync=shampoo_budget is not None) if has_wire else None
    activations = (
        None if activation_budget is None else size("activation_budget", activation_budget)
    )
    with claim(trainer):
        if shampoo_budget is not None:
            _use_shampoo(trainer, size("shampoo_budget", shampoo_budget), is_shared=not run)
    if run:
        _leave_broadcast_out(trainer.accelerator)
    install(trainer, run, activations)
    return Attachment(run)


def _use_shampoo(trainer: Trainer, budget: int, *, is_shared: bool) -> None:
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise Error("the Trainer has been given an optimizer, so leave shampoo_budget out")
    group = None if is_shared or not is_distributed() else dist.new_subgroups(1)[0]
    settings = {"lr": trainer.args.learning_rate, "budget": budget, "group": group}
    trainer.optimizer_cls_and_kwargs = (Shampoo, settings)


def _leave_broadcast_out(accelerator: Any) -> None:
    """DDP would send the whole model, frozen weights too. `Run` sends only tensors that differ."""

    def preparing(*_: object, **__: object) -> AbstractContextManager[None]:
        given = accelerator.ddp_handler or DistributedDataParallelKwargs()
        return setting(accelerator, "ddp_handler", _WithoutBroadcast(**vars(given)))

    surround(accelerator, "prepare_model", preparing)


class _WithoutBroadcast(DistributedDataParallelKwargs):
    def to_kwargs(self) -> dict[str, Any]:
        return {**super().to_kwargs(), "init_sync": False}
