"""Error feedback that follows what becomes of each gradient after the backward pass.

The program may clip or unscale the mean before its optimizer steps, or throw it away. What was not
sent must fare the same. So a residual changes only when the optimizer steps, and is kept in the
units of the gradient that the optimizer saw. If a pass has offered `s` times the residual `R` and
left `r` unsent, and the program has multiplied the mean by the gain `c`, then what is owed is

    c r + (1 - c s) R.

That loses nothing whatever `s` was. The best `s` is 1 / c, which is known only afterwards, so a
pass goes by the last gain.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch

from shoestring import Error
from shoestring.torch._ddp.probe import Probe, measure_gains
from shoestring.torch._reducer import Reducer

_MEMORY = 0.9  # of the usual norm, from one step to the next
_LEEWAY = 1.5  # A gradient may be this far under the usual norm and still get its whole residual.
_SPIKE = 4.0  # times the usual norm


@dataclass
class _History:
    """What earlier steps have shown of one parameter."""

    gain: float = 1.0
    usual_norm: float = 0.0  # of this rank's gradient, times the gain
    has_optimizer: bool = False
    has_moved: bool = False  # without one
    is_guessed: bool = False  # The residual is of passes that nothing was seen to apply.


@dataclass
class _Pass:
    """A gradient that is neither applied nor cleared yet. The reducer has what was not sent."""

    offered: float
    norm: float
    scale: float = 1.0  # by which the mean was multiplied, for the GradScaler to undo
    probe: Probe | None = None
    weights: torch.Tensor | None = None  # at the probe, while no optimizer is known

    def is_as_it_was(self, parameter: torch.Tensor) -> bool:
        """Says whether the parameter still has those weights."""
        return self.probe is None or torch.equal(self.weights, self.probe.take(parameter))


class GradientFeedback:
    """Keeps the reducer's residuals for these parameters."""

    def __init__(self, reducer: Reducer, parameters: Mapping[str, torch.Tensor]) -> None:
        self._reducer, self._parameters = reducer, parameters
        self._histories = {name: _History() for name in parameters}
        self._open: dict[str, _Pass] = {}
        self._new: dict[str, _Pass] = {}  # of the backward pass that is running
        self._may_have_moved = False

    def before_accumulating(self, name: str) -> None:
        """Looks whether the program is done with the last gradient, before the next is added."""
        if self._may_have_moved:
            self._look_for_an_update()
        if name in self._open:
            gradient = self._parameters[name].grad
            if gradient is None or not gradient.any():
                self._close_unapplied(name)

    def before_sending(self, name: str) -> None:
        """Is called before the reducer's `values` take the new gradient."""
        self.before_accumulating(name)  # An unused parameter has had no such call.
        if name in self._open:  # The gradient holds the last mean, so the rest of that goes on.
            self._reducer.means[name].copy_(self._reducer.values[name])

    def offer(self, name: str) -> None:
        """Gives the reducer what is to be sent along with the new gradient."""
        norm = float(torch.linalg.vector_norm(self._reducer.values[name]))
        if earlier := self._open.pop(name, None):
            self._new[name] = _Pass(earlier.offered, norm)
            return
        history, share = self._histories[name], 1.0
        if history.gain != 1:
            # The last gain may not hold, as after a bad batch or a drop of the loss's scale. The
            # gradient's own norm then shows it.
            limit = _LEEWAY * norm / history.usual_norm if history.usual_norm else math.inf
            share = math.copysign(min(1 / abs(history.gain), limit), history.gain)
        torch.mul(self._reducer.residuals[name], share, out=self._reducer.means[name])
        self._new[name] = _Pass(share, norm)

    def after_sending(self, gradients: Mapping[str, torch.Tensor], scale: float) -> None:
        """Takes the gradients that the program will see."""
        passes, self._new = self._new, {}
        self._may_have_moved = True
        for name, last in passes.items():
            parameter = self._parameters[name]
            if parameter.numel() == 0:
                continue
            last.scale = scale
            last.probe = Probe(parameter, gradients[name], self._reducer.means[name])
            if not self._histories[name].has_optimizer:
                last.weights = last.probe.take(parameter)
            self._open[name] = last

    def after_overflow(self) -> None:
        """The step will be skipped, and the loss may get a lower scale."""
        for name, history in self._histories.items():
            if history.has_moved and not history.has_optimizer:  # No gain would show that.
                self._reducer.residuals[name].zero_()

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Counts the gradients that this optimizer applies."""
        if not self._open:
            return
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        names = [name for name in self._open if id(self._parameters[name]) in own]
        passes = {name: self._open.pop(name) for name in names}
        # A fused optimizer is told of the loss's scale and of an overflow, and deals with both.
        if float(getattr(optimizer, "found_inf", None) or 0):
            return
        unscaled_by = float(getattr(optimizer, "grad_scale", None) or 1)
        gains = {name: gain / unscaled_by for name, gain in self._gains_of(passes).items() if gain}
        is_clipped = any(_SPIKE * abs(gains[n]) < abs(self._histories[n].gain) for n in gains)
        for name, gain in gains.items():
            last, limit = passes[name], _SPIKE * self._histories[name].usual_norm
            # Clipping by value shows only in the tensors of which the bad values were sent.
            if is_clipped and 0 < limit < abs(gain) * last.norm:
                self._count_step(name, last, gain * limit / (abs(gain) * last.norm))
            else:
                self._count_step(name, last, gain)

    def state_dict(self) -> dict[str, Any]:
        """Gives this rank's residuals, and what it knows of each parameter."""
        self._look_for_an_update()
        for name in [name for name in self._open if not self._histories[name].has_optimizer]:
            self._close_unapplied(name)
        histories = {name: astuple(history) for name, history in self._histories.items()}
        return {**self._reducer.state_dict(), "histories": histories}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, or raises and changes nothing."""
        histories = {name: _read_history(state, name) for name in self._parameters}
        self._reducer.load_state_dict(state)
        self._histories, self._open = histories, {}

    def _gains_of(self, passes: Mapping[str, _Pass]) -> dict[str, float]:
        """Leaves out the gradients that are gone."""
        seen = {
            name: (last.probe.values, last.probe.take(gradient))
            for name, last in passes.items()
            if last.probe and (gradient := self._parameters[name].grad) is not None
        }
        if not seen:
            return {}
        gains = measure_gains(*zip(*seen.values(), strict=True))
        gains *= [passes[name].scale for name in seen]
        known = gains[np.isfinite(gains)]
        # A mean of zeros shows nothing, and has most likely fared as the others have.
        return {
            name: float(gain)
            if math.isfinite(gain)
            else float(np.median(known) if known.size else self._histories[name].gain)
            for name, gain in zip(seen, gains, strict=True)
        }

    def _count_step(self, name: str, last: _Pass, gain: float) -> None:
        history, residual = self._histories[name], self._reducer.residuals[name]
        gain = 1.0 if abs(gain - 1) < 1e-4 else gain
        # Before the first step, a residual is in the units of the backward pass.
        unoffered = 1 - gain * last.offered if history.has_optimizer else 0.0
        if history.is_guessed:
            residual.zero_()
        elif unoffered == 0:
            torch.mul(self._reducer.values[name], gain, out=residual)
        else:
            residual.mul_(unoffered).add_(self._reducer.values[name], alpha=gain)
        usual = _next_usual(history.usual_norm * history.has_optimizer, abs(gain) * last.norm)
        self._histories[name] = _History(gain, usual, has_optimizer=True)

    def _look_for_an_update(self) -> None:
        """Counts the gradients of a program that has changed the weights without an optimizer."""
        self._may_have_moved = False
        passes = {name: last for name, last in self._open.items() if last.weights is not None}
        if all(last.is_as_it_was(self._parameters[name]) for name, last in passes.items()):
            return
        for name, last in passes.items():
            del self._open[name]
            # The gain cannot be seen, so a gradient far above the usual is taken to be clipped.
            usual = self._histories[name].usual_norm
            is_spike = 0 < _SPIKE * usual < last.norm
            gain = usual / last.norm if is_spike else 1.0
            torch.mul(self._reducer.values[name], gain, out=self._reducer.residuals[name])
            usual = _SPIKE * usual if is_spike else _next_usual(usual, last.norm)
            self._histories[name] = _History(usual_norm=usual, has_moved=True)

    def _close_unapplied(self, name: str) -> None:
        """Until the weights have been seen to change, every gradient is taken to be applied."""
        del self._open[name]
        history = self._histories[name]
        if not (history.has_optimizer or history.has_moved):
            history.is_guessed = True
            self._reducer.residuals[name].copy_(self._reducer.values[name])


def _next_usual(usual: float, norm: float) -> float:
    return max(norm, _MEMORY * usual) if 0 < norm < math.inf else usual


def _read_history(state: Mapping[str, Any], name: str) -> _History:
    try:
        gain, norm, *flags = state["histories"][name] if "histories" in state else (1, 0)
        history = _History(float(gain), float(norm), *map(bool, flags))
    except (KeyError, TypeError, ValueError):
        raise Error(f"the state dict has no sound history of {name!r}") from None
    if not (0 < abs(history.gain) < math.inf and 0 <= history.usual_norm < math.inf):
        raise Error(f"the state dict has no sound history of {name!r}")
    return history
