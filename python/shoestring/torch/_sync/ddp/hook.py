"""Putting the hook on a model, and on its copies."""

import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring import Error, Unsupported
from shoestring._arguments import Effort
from shoestring.torch._sync.buffers import start_as_the_first_rank
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.ddp.backward import BackwardPass
from shoestring.torch._sync.ddp.feedback import GradientFeedback
from shoestring.torch._sync.ddp.fsdp import ShardHook
from shoestring.torch._sync.ddp.watch import watch
from shoestring.torch._sync.gloo import GlooChannel
from shoestring.torch._sync.reducer import Reducer, Settings
from shoestring.torch._sync.sites import fsdp_modules
from shoestring.torch._sync.states import Saved, States
from shoestring.torch._sync.stats import Stats


def compress_gradients(
    model: torch.nn.Module,
    *,
    ratio: float | None = None,
    max_bytes: int | str | None = None,
    scaler: Any = None,
    group: dist.ProcessGroup | None = None,
    sharded: bool | None = None,
    effort: Effort = "best",
    threads: int | None = None,
) -> "GradientCompression":
    """Makes a DDP or FSDP model average its gradients as packets, with error feedback.

    Call it on every rank, with the same budget, before the first step. All ranks then get the same
    gradients, bit for bit.

    Args:
        model: A `DistributedDataParallel` model with no other communication hook, or one under
            `fully_shard` with no all-reduce hook.
        ratio: A cap on one rank's gradients in one step: their own bytes divided by this. The
            default is 100. If that leaves no room for the headers, the least cap that works is
            used.
        max_bytes: That cap in bytes, or like "100kB", in place of `ratio`.
        scaler: Your `GradScaler`, if you have one. Without it, the hook works the scale out.
        group: For a model under `fully_shard`, the ranks that hold the same shard at all sites.
            Under HSDP, the default is the mesh's first dimension.
        sharded: If True, each rank averages one share of the gradients. Its traffic then does not
            grow with the number of ranks, but values are rounded twice. If False, each rank sends
            its packet to all others. The default is True among more than four ranks.
        effort: As for `shoestring.pack`.
        threads: As for `shoestring.pack`.

    Returns:
        This rank's state, for checkpoints.

    Raises:
        BudgetTooSmall: `max_bytes` leaves no room for the headers.
        Unsupported: The model has sparse embeddings or complex parameters, or was made with
            `skip_all_reduce_unused_params`.
        Error: The model has a hook already, or the ranks differ in their models or budgets.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(400, 400))
        >>> compression = shoestring.torch.compress_gradients(model, ratio=100)
        >>> model(torch.ones(8, 400)).sum().backward()  # and train as before
    """
    model = getattr(model, "_orig_mod", model)  # from under `torch.compile`
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise Error(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    settings = Settings(ratio, max_bytes, sharded, effort, threads)
    if isinstance(model, torch.nn.Module) and fsdp_modules(model):
        return _compress_shards(model, settings, scaler, group)
    parameters = _parameters_of(model)
    if group is not None:
        raise Error("give the group to DistributedDataParallel, as its process_group")
    state = GradientCompression(
        model, parameters, GlooChannel(model.process_group), settings, scaler
    )
    _register(model, _Hook(model, settings, state))
    return state


class GradientCompression:
    """One rank's residuals and traffic. Get it from `compress_gradients`; do not make one.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(400, 400))
        >>> compression = shoestring.torch.compress_gradients(model, max_bytes=5000)
        >>> compression.bytes_sent <= 5000 * torch.distributed.get_world_size()
        True
        >>> compression.stats().bytes_sent
        0
        >>> path = f"compression-{torch.distributed.get_rank()}.pt"
        >>> torch.save(compression.state_dict(), path)
        >>> compression.load_state_dict(torch.load(path))
    """

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Mapping[str, torch.Tensor],
        channel: Channel,
        settings: Settings,
        scaler: Any,
    ) -> None:
        self._model, self._scaler = weakref.ref(model), scaler
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._channel = channel
        self._states = States("GradientCompression", parameters, channel.rank, channel.ranks)
        self._reducer = Reducer(parameters, self._channel, settings)
        self._feedback = GradientFeedback(self._reducer, parameters)
        watch(self._feedback, parameters)

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank sends in each step, to all the other ranks together."""
        return self._reducer.bytes_sent

    def stats(self) -> Stats:
        """Tells what this rank has sent, and how far behind its packets are.

        Returns:
            The figures since `compress_gradients` was called.
        """
        return self._reducer.stats()

    def state_dict(self) -> dict[str, Any]:
        """Copies this rank's state. Each rank saves its own, beside the model and the optimizer.

        Returns:
            A dict for `torch.save` or torch.distributed.checkpoint, with this rank's residuals.
        """
        return self._states.save(self._feedback.save())

    def load_state_dict(self, state: Saved) -> None:
        """Restores this rank's state, so that a resumed run equals an unbroken one.

        Args:
            state: What `state_dict` returned on this rank. For another number of ranks, give a
                list of what it returned on all the old ones.

        Raises:
            Error: The state is from another rank or model. Nothing has changed.
        """
        self._feedback.load(self._states.load(state, [], ["residuals"]))

    def _new_pass(self, join_channel: Channel | None = None) -> BackwardPass:
        scale = self._scaler.get_scale() if self._scaler else 1.0
        return BackwardPass(self._reducer, self._feedback, scale, join_channel)

    def _take(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if bucket.index() == 0:
            # `join` sets this, and DDP heeds it only if it has no hook.
            counts_all = getattr(self._model(), "_divide_by_initial_world_size", True)
            self._pass = self._new_pass(None if counts_all else self._channel)
        try:
            names = [self._names[parameter] for parameter in bucket.parameters()]
        except KeyError:
            raise Unsupported("freeze parameters before you wrap the model in DDP") from None
        self._pass.add(dict(zip(names, bucket.gradients(), strict=True)), bucket.is_last())
        return self._pass.done


class _Hook:
    """One model's hook. If it is given no state, it makes one in the first backward pass.

    Making one takes all ranks, and a copy of a model may well be used on one rank alone.
    """

    def __init__(
        self, model: DistributedDataParallel, settings: Settings, state: GradientCompression | None
    ) -> None:
        self._model, self.settings = weakref.ref(model), settings
        if state:
            self.state = state

    @cached_property
    def state(self) -> GradientCompression:
        """Of this rank."""
        model: Any = self._model()
        channel = GlooChannel(model.process_group)
        return GradientCompression(model, _parameters_of(model), channel, self.settings, None)

    def __call__(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()

        def give_buffer(done: torch.futures.Future) -> torch.Tensor:
            done.wait()  # DDP learns of an error only if a callback raises it.
            return buffer

        return self.state._take(bucket).then(give_buffer)


class _ReinstallHook:
    """A forward hook. DDP leaves its own hook out of a copy or a pickle, and this puts one back."""

    def __init__(self, settings: Settings, *, is_due: bool) -> None:
        self.settings, self.is_due = settings, is_due

    def __call__(self, model: DistributedDataParallel, _inputs: object) -> None:
        if self.is_due and torch.is_grad_enabled():
            self.is_due = False
            if not getattr(model, "_comm_hooks", None):  # of the user's own
                _register(model, _Hook(model, self.settings, None))

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings, "is_due": True}


def _compress_shards(
    model: torch.nn.Module, settings: Settings, scaler: Any, group: dist.ProcessGroup | None
) -> GradientCompression:
    hook = ShardHook(model, group)
    channel = GlooChannel(hook.group)
    start_as_the_first_rank(model, dict(model.named_parameters()), channel)
    state = GradientCompression(model, hook.parameters, channel, settings, scaler)
    hook.install(state._feedback, state._new_pass)
    return state


def _register(model: DistributedDataParallel, hook: _Hook) -> None:
    try:  # The model's own method keeps the state in the model, which then cannot be copied.
        dist._register_comm_hook(model.reducer, hook, _Hook.__call__)
    except RuntimeError as error:
        raise Error("this model already has a communication hook") from error
    for other in model._forward_pre_hooks.values():
        if isinstance(other, _ReinstallHook):
            other.settings, other.is_due = hook.settings, False
            return
    model.register_forward_pre_hook(_ReinstallHook(hook.settings, is_due=False))


def _parameters_of(model: DistributedDataParallel) -> dict[str, torch.Tensor]:
    """Gives those that DDP averages, last first, as a backward pass reaches them."""
    if not isinstance(model, DistributedDataParallel):
        raise Error(
            "expected a DistributedDataParallel model or one under fully_shard, "
            f"not {type(model).__name__}"
        )
    if getattr(model, "_use_python_reducer", False):
        raise Unsupported("leave out optimize_ddp='python_reducer', under which DDP has no buckets")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise Unsupported("leave out skip_all_reduce_unused_params; such parameters take no room")
    for name, module in model.module.named_modules():
        if getattr(module, "sparse", False) is True and hasattr(module, "num_embeddings"):
            raise Unsupported(f"embedding {name!r} has sparse gradients; give it sparse=False")
    return {
        name: parameter
        for name, parameter in reversed(list(model.module.named_parameters()))
        if parameter.requires_grad and name not in model.parameters_to_ignore
    }
