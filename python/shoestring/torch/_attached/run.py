"""Putting packets in the place of a host's own all-reduce."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring import Error, Unsupported
from shoestring._views import is_sharded
from shoestring.torch._attached.patching import setting
from shoestring.torch._sync.buffers import buffers_of, start_as_the_first_rank
from shoestring.torch._sync.ddp.hook import GradientCompression, compress_gradients
from shoestring.torch._sync.gloo import GlooChannel
from shoestring.torch._sync.overlapped.link import parse_link
from shoestring.torch._sync.overlapped.sync import Sync, checked_ratio, fit_link_anew
from shoestring.torch._sync.replicas import Replicas
from shoestring.torch._sync.stats import Stats

_LOG = logging.getLogger("shoestring")
_MOST_FOR_THE_HOOK = 100  # the ratio up to which its loss is the lower

# As inside DDP's `no_sync`, and with no buffers broadcast and no look at the graph.
_QUIET_DDP = (
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "find_unused_parameters",
    "static_graph",
)


class Run:
    """One rank's training under a host. It may be started again after it has been stopped.

    Attributes:
        link: As given.
        uses_sync: Whether the ranks take steps of their own, or else average their gradients.
        method: What sends the packets. It is None before `start`, and in a single process.
    """

    def __init__(self, ratio: float | None, link: str | None, *, needs_sync: bool = False) -> None:
        if (ratio is None) == (link is None):
            raise Error('give either a ratio, such as ratio=300, or a link, such as link="50Mbit"')
        if link is not None:
            parse_link(link)
        self._ratio, self.link = None if ratio is None else checked_ratio(ratio), link
        self.uses_sync = needs_sync or self._ratio is None or self._ratio > _MOST_FOR_THE_HOOK
        self.method: Sync | GradientCompression | None = None
        self._hooked: torch.nn.Module | None = None  # A hook cannot be taken off again.
        self._join: Callable[[], None] | None = None  # while the ranks can come apart
        self._undo, self._joined_at = ExitStack(), 0

    def start(self, prepared: torch.nn.Module, optimizer: Any, scaler: Any = None) -> None:
        """Takes the model as the host calls it, and the optimizer that it steps."""
        self.stop()
        if not is_distributed():
            _LOG.warning("there is one process, so shoestring has nothing to send")
            return
        ddp, model = unwrapped(prepared)
        is_hsdp = _check_sharding(model)
        self.uses_sync |= not (ddp or is_hsdp)
        if self.uses_sync:
            self._start_sync(model, optimizer, ddp)
        else:
            self._start_hook(model, scaler, ddp)
        self._joined_at = self.stats().steps

    def stop(self) -> None:
        """Gives the optimizer and DDP back to the host, and waits for no other rank."""
        self._undo.close()
        self._join = None

    def is_apart(self) -> bool:
        """Says whether the ranks' models may differ. Under the hook, only buffers can."""
        return self._join is not None and self.stats().steps != self._joined_at

    def finish(self) -> None:
        """Gives all ranks one model. All must call it."""
        if self._join and self.is_apart():
            self._joined_at = self.stats().steps
            self._join()

    def stats(self) -> Stats:
        """Gives zeros if nothing is sent."""
        return self.method.stats() if self.method else Stats()

    def figures(self) -> dict[str, float]:
        """Gives what goes into the host's logs."""
        names = ("bytes_sent", "error", "lag", "waiting_seconds") if self.method else ()
        stats = self.stats()
        return {f"shoestring/{name}": getattr(stats, name) for name in names}

    def load(self, states: list[dict[str, Any]], link: str | None) -> None:
        """Takes the method's states, which were saved just after `finish`, and their run's link."""
        if self.method is None or not states:
            return
        if states[0]["shoestring"] != type(self.method).__name__:
            _LOG.warning(
                "the checkpoint is from another method than this ratio takes, so what its ranks "
                "had not sent yet is dropped"
            )
            return
        self.method.load_state_dict(states)
        self._joined_at = self.stats().steps
        if isinstance(self.method, Sync):
            if self._ratio not in (None, self.method.ratio):
                self.method.ratio = self._ratio
            elif self.link not in (None, link):
                fit_link_anew(self.method)

    def _start_sync(
        self, model: torch.nn.Module, optimizer: Any, ddp: DistributedDataParallel | None
    ) -> None:
        group = ddp.process_group if ddp else None
        self.method = sync = Sync(model, optimizer, ratio=self._ratio, link=self.link, group=group)
        self._join = sync.finish
        self._undo.callback(sync.close)
        for name in _QUIET_DDP if ddp else ():
            self._undo.enter_context(setting(ddp, name, False))

    def _start_hook(
        self, model: torch.nn.Module, scaler: Any, ddp: DistributedDataParallel | None
    ) -> None:
        if ddp:  # It may have been told not to broadcast the model.
            channel = self._undo.enter_context(closing(GlooChannel(ddp.process_group)))
            start_as_the_first_rank(model, dict(model.named_parameters()), channel)
            # It would send all buffers in each step, constant ones too.
            if ddp.broadcast_buffers and buffers_of(model):
                self._join = partial(start_as_the_first_rank, model, {}, channel)
            self._undo.enter_context(setting(ddp, "broadcast_buffers", False))
        if self._hooked is not (ddp or model):
            self.method = compress_gradients(ddp or model, ratio=self._ratio, scaler=scaler)
            self._hooked = ddp or model


def unwrapped(prepared: torch.nn.Module) -> tuple[DistributedDataParallel | None, torch.nn.Module]:
    """Gives the DDP that a host has put around a model, if any, and the model."""
    ddp = next((m for m in prepared.modules() if isinstance(m, DistributedDataParallel)), None)
    return ddp, ddp.module if ddp else getattr(prepared, "_orig_mod", prepared)


def is_distributed() -> bool:
    """Says whether there are other ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _check_sharding(model: torch.nn.Module) -> bool:
    """Says whether it is sharded within sites."""
    if not any(map(is_sharded, model.parameters())):
        return False
    try:
        if Replicas(model, None).is_hsdp:
            return True
    except Error:
        pass
    raise Unsupported(
        "the model is sharded over all ranks, so there are no replicas to send packets between; "
        "shard it within each site, as with ParallelismConfig(dp_replicate_size=sites, "
        "dp_shard_size=ranks_at_a_site)"
    )
