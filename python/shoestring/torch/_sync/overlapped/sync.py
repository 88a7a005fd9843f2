"""Data-parallel training on a byte budget, from one line."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shoestring import Error
from shoestring._arguments import real, thread_count
from shoestring.torch._saved import check_label, labelled
from shoestring.torch._sync.buffers import start_as_the_first_rank
from shoestring.torch._sync.gloo import channel_for
from shoestring.torch._sync.load_watch import LoadWatch
from shoestring.torch._sync.overlapped.link import StepTimer, parse_link
from shoestring.torch._sync.overlapped.meetings import Meetings
from shoestring.torch._sync.overlapped.steps import StepHooks
from shoestring.torch._sync.overlapped.untrained import Untrained
from shoestring.torch._sync.overlapped.weights import Weights, parameters_of
from shoestring.torch._sync.stats import Stats

_DEFAULT_RATIO = 1000


class Sync:
    """Trains one model on several ranks, and sends a given number of bytes for each step.

    Make one on every rank, after loading weights and freezing parameters, and then run your usual
    loop without DDP. All ranks start from the first one's model. Each then takes its own steps, and
    the ranks exchange packets in the background. Their weights differ a little until `finish`.

    Args:
        model: The model, not wrapped in DDP.
        optimizer: Any torch optimizer. If there are several, give the one that steps last.
        ratio: The bytes of the trained parameters, divided by what a rank sends to all the others
            for each step, on average. The default is 1000.
        link: A rank's bandwidth, like "50Mbit", in place of `ratio`. Sync then times the first
            steps, and picks the lowest ratio whose packets travel while the next steps run.
        group: The process group of the ranks that train together. The default is all ranks.
        threads: As for `shoestring.pack`.

    Raises:
        Error: The ranks differ in their models or settings, or an argument makes no sense.
        NonFinite: A trained parameter holds a NaN or an infinity. If that happens later on any
            rank, `optimizer.step()` raises it on every rank.
        Unsupported: A parameter is sharded, complex or has no values yet.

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
        threads: int | None = None,
    ) -> None:
        _check_kinds(model, optimizer, group)
        if ratio is not None and link is not None:
            raise Error("give ratio or link, not both")
        self._link = None if link is None else parse_link(link)
        wanted = None if self._link else _checked(_DEFAULT_RATIO if ratio is None else ratio)
        threads, parameters = thread_count(threads), parameters_of(model, optimizer)
        self._weights = Weights(parameters)

        # Meetings have a channel to themselves, since they run while the program goes on.
        self._channel = channel = channel_for(group)
        channel.check_same("Sync's ratio or link", (wanted, self._link))
        start_as_the_first_rank(model, parameters, channel)
        self._untrained = Untrained(model)
        reserve = self._untrained.bytes_to_reserve(channel.ranks)
        self._meetings = Meetings(self._weights, channel_for(group), reserve, threads)
        if wanted:
            self._meetings.core.set_budget(self._weights.nbytes / wanted)
        self._timer, self._loads = StepTimer(), LoadWatch(model)
        self._hooks = StepHooks(optimizer, torch.compiler.disable(self._after_step))

    @property
    def ratio(self) -> float | None:
        """The ratio in use. With `link`, it is None until the first steps have been timed.

        To change it, set it on every rank after the same step. That waits for the other ranks.
        """
        budget = self._meetings.core.budget()
        # The rounding takes back that of the division, so that a ratio reads as it was given.
        return float(f"{self._weights.nbytes / budget:.14g}") if budget else None

    @ratio.setter
    def ratio(self, ratio: float) -> None:
        core, wanted = self._meetings.core, _checked(ratio)
        self._meetings.land_all()
        self._channel.check_same("the new ratio", wanted)
        core.set_budget(self._weights.nbytes / wanted)

    def finish(self) -> None:
        """Gives every rank the same model, bit for bit. Call it on every rank.

        Call it at the end, and before you evaluate or export the model. Training may go on
        afterwards, and nothing that was still to be sent is lost. Buffers, such as BatchNorm's
        statistics, are averaged exactly.

        Raises:
            NonFinite: Some rank has diverged. Every rank raises it.
        """
        core = self._meetings.core
        if core.is_finished():
            return
        if not core.budget():
            self._fit_link()
        self._meetings.finish()
        core.charge(self._untrained.average(self._channel))

    def close(self) -> None:
        """Takes Sync off the optimizer, whose later steps then stay on this rank."""
        self._hooks.remove()
        self._loads.stop()

    def stats(self) -> Stats:
        """Tells what this rank has sent, and how far behind its packets are.

        Returns:
            The figures so far.
        """
        return self._meetings.stats()

    def state_dict(self) -> dict[str, Any]:
        """Copies this rank's state, after any step. Save this rank's model and optimizer beside it.

        Returns:
            A dict for `torch.save`, of the size of a float32 copy of the trained parameters.
        """
        state = torch.from_numpy(self._meetings.core.save())
        return labelled("Sync", state=state, checksums=dict(self._untrained.checksums))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores this rank's state and ratio, so that a resumed run equals an unbroken one.

        Args:
            state: What `state_dict` returned on this rank. All ranks load theirs of the same step.

        Raises:
            Error: The state is damaged, or is from another rank, another number of ranks or another
                model. Nothing has changed.
        """
        check_label("Sync", state)
        saved, checksums = state.get("state"), state.get("checksums")
        if not (
            isinstance(saved, torch.Tensor)
            and saved.dtype == torch.uint8
            and isinstance(checksums, Mapping)
        ):
            raise Error("this state dict of a Sync is not whole")
        self._meetings.load(saved.cpu().contiguous().view(-1).numpy())
        self._untrained.checksums = dict(checksums)
        self._loads.stop()

    def _after_step(self) -> None:
        self._loads.check_and_stop("Sync")
        self._weights.check_still_frozen()
        core = self._meetings.core
        core.count_step()
        if not core.budget() and self._timer.note_step():
            self._fit_link()
        self._meetings.take_turns()

    def _fit_link(self) -> None:
        budget = self._timer.agree_on_budget(self._link or 0, self._weights.values, self._channel)
        self._meetings.core.set_budget(budget)


def _checked(ratio: object) -> float:
    if not 0 < (number := real("ratio", ratio)) < math.inf:
        raise Error(f"ratio must be above 0 and finite, not {ratio!r}")
    return number


def _check_kinds(model: object, optimizer: object, group: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Error(f"expected a torch optimizer, not {type(optimizer).__name__}")
    inner = getattr(model, "_orig_mod", model)  # from under `torch.compile`
    if isinstance(inner, DistributedDataParallel) and inner.process_group is (
        group or dist.group.WORLD
    ):
        raise Error(
            "this model is wrapped in DDP, which would send its gradients too; leave DDP out"
        )
