"""Error feedback that follows what becomes of each gradient after the backward pass.

The program may clip or unscale the mean before its optimizer steps, or throw it away. What was not
sent must fare the same. So a residual changes only when the optimizer steps, and is kept in the
units of the gradient that the optimizer saw. If a pass has offered `s` times the residual `R` and
left `r` unsent, and the program has multiplied the mean by the gain `c`, then the next residual is

    c r + (1 - c s) R.

That loses nothing whatever `s` was. The best `s` is 1 / c, which is known only afterwards, so a
pass goes by the last gain.

From the end of a backward pass, each parameter's part of it is *open*, and the reducer's `values`
hold its `r`. It closes in one of four ways:

- An optimizer steps, and it is counted as above.
- The weights change by other means, and it is counted with a gain of 1.
- The program clears the gradient, and it is dropped.
- Another pass adds to the gradient, and takes over its `r`. That also happens after clearing, if
  the program has been seen to sum its passes in tensors of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from shoestring import Error
from shoestring._views import local
from shoestring.torch._sync.ddp.history import SPIKE, History, Seen
from shoestring.torch._sync.ddp.probe import FIXED, Probe, Rows, compare, holds_both, to_rows
from shoestring.torch._sync.reducer import Reducer
from shoestring.torch._sync.states import State


@dataclass
class _OpenPass:
    offered: float
    norm: float  # of this rank's own gradient; over several passes, the largest
    scale: float  # by which the mean was multiplied, for the GradScaler to undo
    probe: Probe
    weights: torch.Tensor | None  # at the probe, while no optimizer is known
    is_cleared: bool = False


class GradientFeedback:
    """Keeps the reducer's residuals for these parameters."""

    def __init__(self, reducer: Reducer, parameters: Mapping[str, torch.Tensor]) -> None:
        self._reducer, self._parameters = reducer, parameters
        self._histories = {name: History() for name in parameters}
        self._sums_by_itself = False  # The program does, so a cleared pass still counts.
        self._open: dict[str, _OpenPass] = {}
        self._cleared_sums: dict[str, torch.Tensor] = {}  # of probes, since the last step
        # Since the last backward pass:
        self._has_looked_at_weights = self._has_seen_clearing = False
        # In the one that is running:
        self._earlier_means: dict[str, torch.Tensor] = {}  # that the gradients still hold
        self._offers: dict[str, tuple[float, float]] = {}  # each one's share and norm

    def before_accumulating(self, name: str) -> None:
        """Looks whether the program is done with the last gradient, before the next is added."""
        if not self._has_looked_at_weights:
            self._count_if_applied_by_hand()
        last = self._open.get(name)
        if last is None or last.is_cleared or not self._is_cleared(name):
            return
        self._has_seen_clearing = last.is_cleared = True
        self._cleared_sums[name] = self._cleared_sums.get(name, 0) + last.probe.values[:FIXED]
        if not self._sums_by_itself:
            self._close_unapplied(name)

    def before_sending(self, name: str) -> None:
        """Is called before the reducer's `values` take the new gradient."""
        self.before_accumulating(name)  # An unused parameter has had no such call.
        if last := self._open.get(name):
            if not last.is_cleared:
                self._earlier_means[name] = self._reducer.means[name] / last.scale
            self._reducer.means[name].copy_(self._reducer.values[name])

    def offer(self, name: str) -> None:
        """Gives the reducer what is to be sent along with the new gradient."""
        values, offered = self._reducer.values[name], self._reducer.means[name]
        earlier = self._earlier_means.pop(name, None)
        if earlier is not None and not torch.equal(values, earlier):
            # A tensor's claim to bytes goes by its new gradient alone.
            values.sub_(earlier)
            offered.add_(earlier)
        norm = float(torch.linalg.vector_norm(values))
        if last := self._open.pop(name, None):
            self._offers[name] = last.offered, max(norm, last.norm)
        else:
            share = self._histories[name].share_to_offer(norm)
            torch.mul(self._reducer.residuals[name], share, out=offered)
            self._offers[name] = share, norm

    def after_sending(self, gradients: Mapping[str, torch.Tensor], scale: float) -> None:
        """Takes the gradients that the program will see."""
        self._has_looked_at_weights = self._has_seen_clearing = False
        for name, parameter in self._parameters.items():
            if gradients[name].numel() != 0:
                probe = Probe(local(parameter), gradients[name], self._reducer.means[name])
                has_optimizer = self._histories[name].seen >= Seen.OPTIMIZER
                weights = None if has_optimizer else probe.take(parameter)
                self._open[name] = _OpenPass(*self._offers[name], scale, probe, weights)

    def after_overflow(self) -> None:
        """The loss may now get a lower scale, which only a gain would show."""
        self._cleared_sums.clear()
        for name, history in self._histories.items():
            if history.seen in (Seen.BY_HAND, Seen.OPTIMIZER):
                self._reducer.residuals[name].zero_()

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Counts the gradients that this optimizer applies."""
        if not self._open:
            return
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        names = [name for name in self._open if id(self._parameters[name]) in own]
        passes = {name: self._open.pop(name) for name in names}
        cleared = {name: self._cleared_sums.pop(name, None) for name in names}
        passes = {
            name: last for name, last in passes.items() if self._parameters[name].grad is not None
        }
        # A fused optimizer is told of the loss's scale and of an overflow, and deals with both.
        if not passes or float(getattr(optimizer, "found_inf", None) or 0):
            return
        gains, shares = self._measure(passes, cleared) / float(
            getattr(optimizer, "grad_scale", None) or 1
        )
        is_clipped = bool(
            (SPIKE * shares < [abs(self._histories[name].gain) for name in passes]).any()
        )
        # A gradient that shows no gain has most likely fared as the others have.
        if (is_known := np.isfinite(gains)).any():
            gains[~is_known] = np.sort(gains[is_known])[is_known.sum() // 2]
        for (name, last), gain in zip(passes.items(), gains.tolist(), strict=True):
            self._count_step(name, last, gain if np.isfinite(gain) else None, is_clipped)

    def save(self) -> State:
        """Gives this rank's residuals, and what it has learnt of the program."""
        self._count_if_applied_by_hand()
        for name in [name for name, last in self._open.items() if last.weights is not None]:
            self._close_unapplied(name)
        residuals = {name: tensor.clone() for name, tensor in self._reducer.residuals.items()}
        histories = {name: history.save() for name, history in self._histories.items()}
        learnt = {"histories": histories, "sums_by_itself": self._sums_by_itself}
        return State({}, {"residuals": residuals}, learnt)

    def load(self, state: State) -> None:
        """Takes what `save` gave, or raises and changes nothing."""
        saved = state.notes.get("histories", dict.fromkeys(self._parameters, History().save()))
        if not isinstance(saved, Mapping):
            raise Error("the state dict has no sound histories")
        self._histories = {name: History.load(name, saved.get(name)) for name in self._parameters}
        for name, residual in state.own["residuals"].items():
            self._reducer.residuals[name].copy_(residual)
        self._sums_by_itself = bool(state.notes.get("sums_by_itself"))
        self._open, self._cleared_sums = {}, {}

    def _is_cleared(self, name: str) -> bool:
        gradient = self._parameters[name].grad
        if gradient is None:
            return True
        if not self._open[name].probe.is_blank:
            return not local(gradient).any()
        # This mean was all zeros as it came, so only the others can tell.
        others = (other for other, last in self._open.items() if not last.probe.is_blank)
        return self._has_seen_clearing or any(map(self._is_cleared, islice(others, 1)))

    def _measure(
        self, passes: Mapping[str, _OpenPass], cleared: Mapping[str, torch.Tensor | None]
    ) -> Rows:
        """Gives what `compare` does for the gradients as they came and as they are now."""
        before = to_rows([last.probe.values for last in passes.values()])
        after = to_rows(
            [last.probe.take(self._parameters[name].grad) for name, last in passes.items()]
        )
        if any(cleared[name] is not None for name in passes):
            sums = [cleared[name] for name in passes]
            earlier = to_rows([torch.zeros(FIXED) if each is None else each for each in sums])
            self._sums_by_itself = holds_both(after[:, :FIXED], before[:, :FIXED], earlier)
            if self._sums_by_itself:
                before, after = before[:, :FIXED] + earlier, after[:, :FIXED]
        return np.stack(compare(before, after)) * [last.scale for last in passes.values()]

    def _count_step(self, name: str, last: _OpenPass, gain: float | None, is_clipped: bool) -> None:
        history, residual = self._histories[name], self._reducer.residuals[name]
        is_guessed, has_units = history.seen == Seen.GUESSED, history.seen == Seen.GAIN
        if gain is not None:
            # Until a gain first shows, all is in the units of the backward pass.
            history.usual_norm *= 1 if has_units else abs(gain)
            history.gain = 1.0 if abs(gain - 1) < 1e-4 else gain
        history.seen = Seen.GAIN if has_units or gain is not None else Seen.OPTIMIZER
        norm = abs(history.gain) * last.norm
        # Clipping by value has no gain. It shows only where the bad values were sent.
        kept = history.share_within_spike(norm) if is_clipped else 1.0
        history.note_norm(kept * norm)
        unoffered = 1 - history.gain * last.offered if has_units else 0.0
        if is_guessed:
            residual.zero_()
        elif unoffered == 0:
            torch.mul(self._reducer.values[name], kept * history.gain, out=residual)
        else:
            residual.mul_(unoffered).add_(self._reducer.values[name], alpha=kept * history.gain)

    def _count_if_applied_by_hand(self) -> None:
        self._has_looked_at_weights = True
        passes = {name: last for name, last in self._open.items() if last.weights is not None}
        if all(
            torch.equal(last.weights, last.probe.take(self._parameters[name]))
            for name, last in passes.items()
        ):
            return
        for name, last in passes.items():
            del self._open[name]
            self._cleared_sums.pop(name, None)
            history = self._histories[name]
            # Clipping cannot be seen here, so a bad batch is taken to have been clipped.
            kept = history.share_within_spike(last.norm)
            torch.mul(self._reducer.values[name], kept, out=self._reducer.residuals[name])
            history.seen = Seen.BY_HAND
            history.note_norm(kept * last.norm)

    def _close_unapplied(self, name: str) -> None:
        """While nothing has been seen to apply a gradient, something unseen may have."""
        del self._open[name]
        if (history := self._histories[name]).seen <= Seen.GUESSED:
            history.seen = Seen.GUESSED
            self._reducer.residuals[name].copy_(self._reducer.values[name])
