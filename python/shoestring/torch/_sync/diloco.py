"""DiLoCo: ranks train apart, and now and then take one outer step together."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from shoestring import Error, NonFinite
from shoestring._arguments import Effort, count, real
from shoestring._interrupts import run_to_the_end
from shoestring._views import local
from shoestring.torch._sync.buffers import (
    average_exactly,
    buffers_of,
    checksums_of,
    overwrite,
    start_as_the_first_rank,
)
from shoestring.torch._sync.channel import CountingChannel
from shoestring.torch._sync.gloo import channel_for
from shoestring.torch._sync.load_watch import LoadWatch
from shoestring.torch._sync.reducer import Reducer, Settings, cap_of
from shoestring.torch._sync.replicas import Replicas
from shoestring.torch._sync.sites import largest_nbytes, reshard
from shoestring.torch._sync.states import Saved, State, States
from shoestring.torch._sync.stats import Stats
from shoestring.torch._sync.weighing import Weighing

_PAPERS_RATE, _PAPERS_MOMENTUM = 0.7, 0.9


class DiLoCo:
    """Lets ranks train apart, and now and then average how far their parameters have moved.

    Call `step` after each step of your own optimizer. Once in `local_steps` steps the ranks meet.
    They send their moves as packets, with error feedback, and all take one outer step together.
    Buffers are averaged exactly, outside the budget.

    By default the outer step is that of `Sync`, which suits sparse packets. It is the paper's, SGD
    with Nesterov momentum along the mean, if you give `outer_lr` or `outer_momentum`, or if the
    ratio is 1 or less.

    Every rank makes one at the same point, after loading weights and freezing parameters. All ranks
    then start from the first rank's parameters and buffers.

    Args:
        model: The model. Do not wrap it in DDP, unless that is over other ranks than `group`.
            It may be sharded, as by `fully_shard`.
        local_steps: The number of steps between meetings.
        ratio: A cap on one rank's move at one meeting: its parameters' bytes divided by this. The
            default is 100.
        max_bytes: That cap in bytes, or like "100kB", in place of `ratio`.
        outer_lr: The learning rate of the paper's outer step. Its default there is 0.7.
        outer_momentum: The momentum of the paper's outer step. Its default there is 0.9.
        group: The process group to average over. The default is all ranks. For a sharded model,
            give the ranks that hold the same shard at all sites.
        samples: The samples in one step of this rank. If all ranks give it, they may differ in
            `local_steps`, and each move counts by the samples that have gone into it.
        sharded: As for `compress_gradients`.
        effort: As for `shoestring.pack`, under the paper's outer step. The other always uses
            "fast", since it needs sparse packets.
        threads: As for `shoestring.pack`.

    Raises:
        BudgetTooSmall: `max_bytes` leaves no room for the headers.
        Error: The ranks differ in their models or settings.

    Examples:
        After `torch.distributed.init_process_group`, on every rank:

        >>> import shoestring.torch, torch
        >>> model = torch.nn.Linear(100, 100)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> diloco = shoestring.torch.DiLoCo(model, local_steps=2, max_bytes=2000)
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     model(torch.ones(8, 100)).square().mean().backward()
        ...     optimizer.step()
        ...     print(diloco.step())
        False
        True
        False
        >>> diloco.sync()  # so that all ranks end with one model
        >>> diloco.bytes_sent <= 2000 * torch.distributed.get_world_size()
        True
        >>> diloco.stats().steps
        3
        >>> diloco.load_state_dict(diloco.state_dict())
    """

    def __init__(
        self,
        model: torch.nn.Module,
        local_steps: int,
        *,
        ratio: float | None = None,
        max_bytes: int | str | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        group: dist.ProcessGroup | None = None,
        samples: float | None = None,
        sharded: bool | None = None,
        effort: Effort = "best",
        threads: int | None = None,
    ) -> None:
        self._model, self._local_steps = model, count("local_steps", local_steps)
        self._rate = _PAPERS_RATE if outer_lr is None else real("outer_lr", outer_lr)
        self._beta = (
            _PAPERS_MOMENTUM if outer_momentum is None else real("outer_momentum", outer_momentum)
        )
        if not (self._local_steps >= 1 and 0 < self._rate < math.inf and 0 <= self._beta < 1):
            raise Error("local_steps and outer_lr must be above 0, and outer_momentum in [0, 1)")
        self._samples = None if samples is None else real("samples", samples)
        if self._samples is not None and not 1 <= self._samples <= 1e12:
            raise Error("samples must be from 1 to 1e12")
        if not isinstance(model, torch.nn.Module):
            raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
        reshard(model)
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not parameters:
            raise Error("the model has no parameter that requires a gradient")

        settings = Settings(ratio, max_bytes, sharded, effort, threads)
        is_compressed = cap_of(parameters, settings) < largest_nbytes(parameters.values())
        self._steps_as_sync = is_compressed and outer_lr is None and outer_momentum is None
        replicas = Replicas(model, group)
        channel = channel_for(replicas.group)
        outer_step = self._steps_as_sync, self._rate, self._beta
        channel.check_same("DiLoCo's settings", (samples is None and self._local_steps, outer_step))
        start_as_the_first_rank(model, dict(model.named_parameters()), channel)
        if self._steps_as_sync:
            everyones = channel.gather(str(self._local_steps).encode())
            settings = settings._replace(local_steps=max(map(int, everyones)))
        self._reducer = Reducer(parameters, channel, settings)
        self._channel = CountingChannel(channel)
        self._weighing = Weighing(self._reducer, self._channel)
        self._states = States("DiLoCo", parameters, channel.rank, channel.ranks)
        buffers = {name: own.to_dense() for name, own in buffers_of(model).items()}

        self._steps = self._all_steps = 0
        self._buffers = {name: _copy(buffer, buffer.dtype) for name, buffer in buffers.items()}
        self._anchors = {
            name: _copy(local(parameter), torch.promote_types(parameter.dtype, torch.float32))
            for name, parameter in parameters.items()
        }
        zero = torch.zeros(
            (), device="cpu"
        )  # Sync's step has no momentum, so this takes no memory.
        self._momenta = {n: zero.to(a.dtype).expand(a.shape) for n, a in self._anchors.items()}
        self._checksums = checksums_of(self._frozen())
        self._loads = LoadWatch(model)
        replicas.stop_all_reduce()

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank sends at each meeting, not counting buffers."""
        return self._reducer.bytes_sent

    def stats(self) -> Stats:
        """Tells what this rank has sent, and how far behind its packets are.

        Returns:
            The figures since this DiLoCo was made. The bytes include the buffers'.
        """
        stats = self._reducer.stats(self._local_steps)
        nbytes = stats.bytes_sent + self._channel.bytes_sent
        return replace(
            stats, steps=self._all_steps, bytes_sent=nbytes, left_out=self._weighing.left_out
        )

    def step(self) -> bool:
        """Counts one local step, and meets the other ranks if it is time to.

        Returns:
            Whether the ranks have met.

        Raises:
            NonFinite: Some rank has diverged. Every rank raises it, and no model has changed.
            Error: Weights were loaded, or a parameter was unfrozen, after this DiLoCo was made.
        """
        self._loads.check("DiLoCo")
        self._loads.stop()
        self._all_steps += 1
        self._steps += 1
        if self._steps < self._local_steps:
            return False
        self.sync()
        return True

    @torch.no_grad()
    def sync(self) -> None:
        """Meets the other ranks now, so that all hold the same model. Call it on every rank.

        It does nothing if there has been no local step since the last meeting.

        Raises:
            NonFinite: Some rank has diverged. Every rank raises it, and nothing has changed.
        """
        if self._steps == 0:
            return
        parameters = self._shards()
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and name not in self._anchors:
                raise Error(f"{name!r} was not trained when DiLoCo was made; make a new one")
        frozen = self._frozen()
        checksums = checksums_of(frozen)
        # A program may set such a parameter itself, as it does a teacher's or a codebook.
        written = {n: p for n, p in frozen.items() if checksums[n] != self._checksums.get(n)}
        buffers = buffers_of(self._model)
        with self._reducer.waiting.running():
            exact = average_exactly(buffers | written, self._buffers, self._channel)
            self._average_moves(parameters)
        self._take_outer_step(parameters, exact, checksums)

    def _average_moves(self, parameters: Mapping[str, torch.Tensor]) -> None:
        reducer = self._reducer
        for name, move in reducer.values.items():
            torch.sub(
                self._start_of(name, parameters[name].dtype), parameters[name].cpu(), out=move
            )
            reducer.means[name].copy_(reducer.residuals[name])
        self._weighing.scale_moves(self._steps, self._samples)
        for index in range(len(reducer.names)):
            reducer.start(index)
        try:
            reducer.finish()
        except NonFinite:
            raise NonFinite("the parameters of some rank hold a NaN or an infinity") from None

    def _take_outer_step(
        self,
        parameters: Mapping[str, torch.Tensor],
        exact: Mapping[str, torch.Tensor],
        checksums: dict[str, str],
    ) -> None:
        """The other ranks take it too, so Ctrl-C must not leave it half done."""
        names = list(self._anchors)
        results: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

        def step() -> None:
            while names:
                name = names[-1]
                if name not in results:
                    results.clear()
                    results[name] = self._stepped(name)
                self._momenta[name], self._anchors[name] = results[name]
                parameters[name].copy_(self._anchors[name])
                self._reducer.residuals[name].copy_(self._reducer.values[name])
                names.pop()
            for name, mean in exact.items():
                overwrite(self._model, name, mean)
            written = {name: parameters[name] for name in exact if name in parameters}
            self._checksums = checksums | checksums_of(written)
            self._buffers |= {name: mean for name, mean in exact.items() if name not in written}
            self._steps = 0

        run_to_the_end(step)

    def _stepped(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives a parameter's next momentum and anchor."""
        if self._steps_as_sync:  # The core has worked the step out.
            return self._momenta[name], self._anchors[name] - self._reducer.means[name]
        # No operation here may be fused, as `alpha=` is on some CPUs, or ranks would drift.
        mean = self._reducer.means[name]
        momentum = (self._momenta[name] * self._beta).add_(mean)
        return momentum, self._anchors[name] - (momentum * self._beta).add_(mean).mul_(self._rate)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Copies this rank's state, at any step. Save this rank's model and optimizer beside it.

        Returns:
            A dict for `torch.save` or torch.distributed.checkpoint. It has the model of the last
            meeting, the outer momentum, and this rank's residuals and moves.
        """
        shards = self._shards()
        moves = {n: self._start_of(n, shards[n].dtype) - shards[n].cpu() for n in self._anchors}
        common = {"anchors": _copies(self._anchors), "momenta": _copies(self._momenta)}
        own = {"residuals": _copies(self._reducer.residuals), "moves": moves}
        notes = {
            "steps": self._steps,
            "buffers": _copies(self._buffers),
            "checksums": dict(self._checksums),
            "sizes": self._weighing.save(),
        }
        return self._states.save(State(common, own, notes))

    @torch.no_grad()
    def load_state_dict(self, state: Saved) -> None:
        """Restores this rank's state and trained weights.

        Args:
            state: What `state_dict` returned on this rank. For another number of ranks, give a
                list of what it returned on all the old ones.

        Raises:
            Error: The state is from another rank or model. Nothing has changed.
        """
        shards = self._shards()
        common, own, notes, has_moved = self._states.load(
            state, ["anchors", "momenta"], ["residuals", "moves"]
        )
        steps = count("the saved steps", notes.get("steps"))
        buffers = self._check_buffers(notes.get("buffers"))
        checksums = notes.get("checksums", checksums_of(self._frozen()))
        if not isinstance(checksums, Mapping):
            raise Error("the state dict has no sound checksums")
        self._weighing.load(notes.get("sizes", ()))
        for name, anchor in self._anchors.items():
            anchor.copy_(common["anchors"][name])
            self._momenta[name] = _copy(common["momenta"][name], anchor.dtype)
            self._reducer.residuals[name].copy_(own["residuals"][name])
            if not notes.get("lacks_moves"):
                self._restore(name, shards[name], own["moves"][name])
        # The notes of another shard would be another base than the other ranks have.
        self._buffers, self._checksums = (
            ({}, checksums_of(self._frozen())) if has_moved else (buffers, dict(checksums))
        )
        self._steps = steps
        self._loads.stop()

    def _restore(self, name: str, shard: torch.Tensor, move: torch.Tensor) -> None:
        """torch.distributed.checkpoint keeps only one rank's model. A right value is left alone."""
        start, now = self._start_of(name, shard.dtype), shard.cpu()
        shard.copy_(now.where(start - now == move, start - move))

    def _check_buffers(self, saved: object) -> dict[str, torch.Tensor]:
        """They may have any shape, and one that is missing will travel whole."""
        if not isinstance(saved, Mapping):
            raise Error("the state dict has no buffers")
        for name, tensor in saved.items():
            if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
                raise Error(f"{name!r} of the saved buffers is not a tensor")
        own = buffers_of(self._model)
        return {name: _copy(saved[name], saved[name].dtype) for name in own if name in saved}

    def _frozen(self) -> dict[str, torch.Tensor]:
        parameters = self._model.named_parameters()
        return {name: local(own) for name, own in parameters if name not in self._anchors}

    def _shards(self) -> dict[str, torch.Tensor]:
        """Loading may have replaced the parameters, so they are looked up anew."""
        reshard(self._model)
        return {name: local(own) for name, own in self._model.named_parameters()}

    def _start_of(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """The local steps have started from the anchor as it was rounded."""
        return self._anchors[name].to(dtype).to(self._anchors[name].dtype)


def _copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype, copy=True)
