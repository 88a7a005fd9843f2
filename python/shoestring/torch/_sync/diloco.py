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
from shoestring.torch._saved import check_label, check_tensors, labelled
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
from shoestring.torch._sync.stats import Stats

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
        local_steps: The number of steps between meetings.
        ratio: A cap on one rank's move at one meeting: its parameters' bytes divided by this. The
            default is 100.
        max_bytes: That cap in bytes, or like "100kB", in place of `ratio`.
        outer_lr: The learning rate of the paper's outer step. Its default there is 0.7.
        outer_momentum: The momentum of the paper's outer step. Its default there is 0.9.
        group: The process group to average over. The default is all ranks.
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
        if not isinstance(model, torch.nn.Module):
            raise Error(f"expected a torch.nn.Module, not {type(model).__name__}")
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not parameters:
            raise Error("the model has no parameter that requires a gradient")

        settings = Settings(ratio, max_bytes, sharded, effort, threads)
        is_compressed = cap_of(parameters, settings) < sum(p.nbytes for p in parameters.values())
        self._has_own_rule = is_compressed and outer_lr is None and outer_momentum is None
        channel = channel_for(group)
        outer_step = self._has_own_rule, self._rate, self._beta
        channel.check_same("DiLoCo's settings", (self._local_steps, outer_step))
        start_as_the_first_rank(model, dict(model.named_parameters()), channel)
        if self._has_own_rule:
            settings = settings._replace(local_steps=self._local_steps)
        self._reducer = Reducer(parameters, channel, settings)
        self._channel = CountingChannel(channel)
        buffers = {name: own.to_dense() for name, own in buffers_of(model).items()}

        self._steps = self._all_steps = 0
        self._buffers = {name: _copy(buffer, buffer.dtype) for name, buffer in buffers.items()}
        self._anchors = {
            name: _copy(parameter, torch.promote_types(parameter.dtype, torch.float32))
            for name, parameter in parameters.items()
        }
        self._momenta = {name: torch.zeros_like(anchor) for name, anchor in self._anchors.items()}
        self._checksums = checksums_of(self._frozen())
        self._loads = LoadWatch(model)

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
        return replace(stats, steps=self._all_steps, bytes_sent=nbytes)

    def step(self) -> bool:
        """Counts one local step, and meets the other ranks if it is time to.

        Returns:
            Whether the ranks have met.

        Raises:
            NonFinite: Some rank has diverged. Every rank raises it, and no model has changed.
            Error: Weights were loaded, or a parameter was unfrozen, after this DiLoCo was made.
        """
        self._loads.check_and_stop("DiLoCo")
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
        parameters = dict(self._model.named_parameters())  # Loading may have replaced them.
        for name, parameter in parameters.items():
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
        for index, names in enumerate(reducer.names):
            for name in names:
                parameter, anchor = parameters[name], self._anchors[name]
                # The local steps have started from the anchor as it was rounded.
                start = anchor.to(parameter.dtype).to(anchor.dtype)
                torch.sub(start, parameter.cpu(), out=reducer.values[name])
                reducer.means[name].copy_(reducer.residuals[name])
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
        if (
            self._has_own_rule
        ):  # The core has worked the step out, and the residual is its momentum.
            return self._momenta[name], self._anchors[name] - self._reducer.means[name]
        # No operation here may be fused, as `alpha=` is on some CPUs, or ranks would drift.
        mean = self._reducer.means[name]
        momentum = (self._momenta[name] * self._beta).add_(mean)
        return momentum, self._anchors[name] - (momentum * self._beta).add_(mean).mul_(self._rate)

    def state_dict(self) -> dict[str, Any]:
        """Copies this rank's state, at any step. Save this rank's model and optimizer beside it.

        Returns:
            A dict for `torch.save`, with the model of the last meeting, the outer momentum and this
            rank's residuals.
        """
        fields = {"anchors": self._anchors, "momenta": self._momenta, "buffers": self._buffers}
        state = self._reducer.state_dict()
        for field, own in fields.items():
            state[field] = {name: tensor.clone() for name, tensor in own.items()}
        return labelled("DiLoCo", steps=self._steps, checksums=dict(self._checksums), **state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores this rank's state.

        Args:
            state: What `state_dict` returned on this rank.

        Raises:
            Error: The state is from another rank, another number of ranks or another model. Nothing
                has changed.
        """
        check_label("DiLoCo", state)
        steps = count("the saved steps", state.get("steps"))
        anchors = check_tensors("anchors", state, self._anchors)
        momenta = check_tensors("momenta", state, self._momenta)
        buffers = self._check_buffers(state.get("buffers"))
        checksums = state.get("checksums", checksums_of(self._frozen()))
        if not isinstance(checksums, Mapping):
            raise Error("the state dict has no sound checksums")
        self._reducer.load_state_dict(state)
        for name in self._anchors:
            self._anchors[name].copy_(anchors[name].detach())
            self._momenta[name].copy_(momenta[name].detach())
        self._buffers, self._checksums, self._steps = buffers, dict(checksums), steps
        self._loads.stop()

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
        return {name: parameter for name, parameter in parameters if name not in self._anchors}


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype, copy=True)
