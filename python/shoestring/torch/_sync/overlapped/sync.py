"""Data-parallel training on a byte budget, from one line."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring import Error, _core
from shoestring._arguments import real, thread_count
from shoestring.torch._sync.load_watch import LoadWatch
from shoestring.torch._sync.overlapped import saving
from shoestring.torch._sync.overlapped.link import StepTimer, parse_link
from shoestring.torch._sync.overlapped.peers import Group, Peers
from shoestring.torch._sync.overlapped.quorum import Quorum
from shoestring.torch._sync.overlapped.steps import StepHooks, stepping_optimizer
from shoestring.torch._sync.overlapped.weights import Weights, parameters_of
from shoestring.torch._sync.sites import reshard
from shoestring.torch._sync.states import Saved
from shoestring.torch._sync.stats import Stats

_DEFAULT_RATIO = 1000


class Sync:
    """Trains one model on several ranks, and sends a given number of bytes for each step.

    Make one on every rank, after loading weights and freezing parameters, and then run your usual
    loop without DDP. All ranks start from the first one's model. Each then takes its own steps, and
    the ranks exchange packets in the background. Their weights differ a little until `finish`.

    Args:
        model: The model, not wrapped in DDP. It may be sharded, as by `fully_shard`.
        optimizer: Any torch optimizer. If there are several, give the one that steps last.
        ratio: The bytes of the trained parameters, divided by what a rank sends to all the others
            for each step, on average. The default is 1000.
        link: A rank's bandwidth, like "50Mbit", in place of `ratio`. Sync then times the first
            steps, and picks the lowest ratio whose packets travel while the next steps run.
        group: The process group of the ranks that train together. The default is all ranks.
            For a sharded model, give the ranks that hold the same shard at all sites. Under HSDP,
            those are the default, and its all-reduce between them is stopped.
        manager: A `torchft.Manager`, in place of `group`. Sync then runs its quorums and commits,
            and replicas may fail and join at any time.
        pace: The steps that this rank takes while the fastest takes one, up to 1. A slower rank
            then takes fewer steps between meetings, and does not hold the others up.
        samples: The samples in one step of this rank, if the ranks differ in that. A rank's updates
            count by `pace * samples`.
        threads: As for `shoestring.pack`.

    Raises:
        Error: The ranks differ in their models or settings, or an argument makes no sense.
        NonFinite: A trained parameter holds a NaN or an infinity. If that happens later,
            `optimizer.step()` raises it on that rank alone, and takes its last steps back.
        Unsupported: A parameter is complex, or has no values yet.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> model = torch.nn.Linear(400, 400)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> sync = shoestring.torch.Sync(model, optimizer, ratio=1000)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 400)).square().mean().backward()
        ...     optimizer.step()
        >>> sync.finish()  # every rank now holds the same bits
        >>> sync.stats().bytes_sent <= 50 * 4 * 160_400 / sync.ratio
        True
        >>> sync.load_state_dict(sync.state_dict())
        >>> sync.close()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        ratio: float | None = None,
        link: str | None = None,
        group: dist.ProcessGroup | None = None,
        manager: Any = None,
        pace: float = 1,
        samples: float = 1,
        threads: int | None = None,
    ) -> None:
        _check_model(model, group, manager)
        self._model, self._optimizer = model, stepping_optimizer(optimizer)
        if ratio is not None and link is not None:
            raise Error("give ratio or link, not both")
        self._link = None if link is None else parse_link(link)
        wanted = None if self._link else checked_ratio(_DEFAULT_RATIO if ratio is None else ratio)
        self._pace, samples = real("pace", pace), real("samples", samples)
        reshard(model)
        self._weights = weights = Weights(parameters_of(model, self._optimizer))
        self._peers: Peers = (
            Group(model, weights, group, thread_count(threads), (wanted, self._link))
            if manager is None
            else Quorum(model, weights, manager, thread_count(threads))
        )
        self._core = self._peers.meetings.core
        self._core.set_pace(self._pace, samples)
        if wanted:
            self._peers.set_budget(weights.nbytes / wanted)
        self._timer, self._loads, self._is_closed = StepTimer(), LoadWatch(model), False
        self._is_for_another_link = False
        self._hooks = StepHooks(self._optimizer, torch.compiler.disable(self._after_step))

    @property
    def ratio(self) -> float | None:
        """The ratio in use. With `link`, it is None until the first steps have been timed.

        To change it, set it on every rank after the same step. That waits for the other ranks.
        """
        budget = self._core.budget()
        # The rounding takes back that of the division, so that a ratio reads as it was given.
        return float(f"{self._weights.nbytes / budget:.14g}") if budget else None

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        self._check_open()
        self._peers.set_budget(self._weights.nbytes / checked_ratio(ratio))

    def finish(self) -> None:
        """Gives every rank the same model, bit for bit. Call it on every rank.

        Call it at the end, and before you evaluate or export the model. Training may go on
        afterwards, and nothing that was still to be sent is lost. Buffers, such as BatchNorm's
        statistics, are averaged exactly over the ranks that meet.

        Raises:
            NonFinite: This rank has diverged in its last steps. It has the same model all the same.
            Error: The ranks have loaded states that were not saved together.
        """
        self._check_open()
        self._loads.check("Sync")
        reshard(self._model)
        if not self._core.budget():
            self._fit_link()
        self._peers.finish()
        self._loads.forget()
        self._peers.meetings.raise_if_diverged()

    def close(self) -> None:
        """Takes Sync off the optimizer, whose later steps then stay on this rank."""
        self._hooks.remove()
        self._loads.stop()
        self._peers.close()
        self._is_closed = True

    def stats(self) -> Stats:
        """Tells what this rank has sent, and how far behind its packets are.

        Returns:
            The figures so far.
        """
        return self._peers.meetings.stats()

    def state_dict(self) -> dict[str, Any]:
        """Copies this rank's state, after any step. Save this rank's model and optimizer beside it.

        Returns:
            A dict for `torch.save` or torch.distributed.checkpoint, of ten bytes for each trained
            value.
        """
        return saving.save(self._peers)

    def load_state_dict(self, state: Saved) -> None:
        """Restores this rank's state, ratio and trained weights.

        On the same ranks, a resumed run then equals an unbroken one.

        Args:
            state: What `state_dict` returned on this rank. All ranks load theirs of the same step.
                For another number of ranks, give a list of what it returned on all the old ones.

        Raises:
            Error: The state is damaged, or is from another rank or model. Nothing has changed.
        """
        self._check_open()
        reshard(self._model)
        saving.load(self._peers, state)
        self._loads.stop()

    def _after_step(self) -> None:
        self._loads.check("Sync")
        # torch's `get_state_dict` takes a step at a rate of 0, just before a checkpoint is loaded.
        groups = self._optimizer.param_groups
        if self._loads.is_watching() and any(group.get("lr") != 0 for group in groups):
            self._loads.stop()
        self._weights.check_no_others(self._optimizer)
        self._core.count_step()
        if (self._is_for_another_link or not self._core.budget()) and self._timer.note_step():
            self._fit_link()
        self._peers.take_turns()
        self._loads.forget()
        self._peers.meetings.raise_if_diverged()

    def _fit_link(self) -> None:
        seconds, ranks = self._peers.slowest(self._timer.seconds() * self._pace)
        values, self._is_for_another_link = sum(self._weights.sizes), False
        self._peers.set_budget(_core.budget_for_link(self._link or 0, seconds, values, ranks))

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("this Sync has been closed; make a new one")


def fit_link_anew(sync: Sync) -> None:
    """Has a new Sync time its first steps, although it has loaded a ratio."""
    sync._is_for_another_link = True


def checked_ratio(ratio: object) -> float:
    """Raises for one that makes no sense."""
    if not 1e-3 <= (number := real("ratio", ratio)) < math.inf:
        raise Error(f"ratio must be above 0.001 and finite, not {ratio!r}")
    return number


def _check_model(model: object, group: object, manager: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    if manager is not None and group is not None:
        raise Error("give group or manager, not both")
    inner = getattr(model, "_orig_mod", model)  # from under `torch.compile`
    is_ddp = isinstance(inner, DistributedDataParallel) and manager is None
    if is_ddp and inner.process_group is (group or dist.group.WORLD):
        raise Error(
            "this model is wrapped in DDP, which would send its gradients too; leave DDP out"
        )
