"""The server's side of summable replies: a plan goes down, and only a sum comes back."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shoestring import BudgetTooSmall, Error
from shoestring._core import Budget
from shoestring.flower._server.buffers import find_statistics
from shoestring.flower._wire.model_arrays import ModelArrays
from shoestring.flower._wire.protocol import UPDATE_ROLES
from shoestring.flower._wire.secure_sum import WORD_BYTES, SecureSum
from shoestring.flower._wire.tensors import Tensors, Values, cast, compute_dtype, is_float
from shoestring.summable import SumPlanner


class Summed(NamedTuple):
    """What the server learns from a sum.

    Attributes:
        model: The mean of the nodes' models.
        clipped: The share of their values that were cut off, unless that is private.
        overshoots: The number of nodes that want the server's last step undone.
    """

    model: Tensors
    clipped: float | None
    overshoots: int


class Summation:
    """Keeps one planner for as long as the model keeps its names and shapes."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._planner: SumPlanner | None = None
        self._model: Tensors = {}
        self._updates: set[str] = set()
        self._is_private = self._has_finished = False

    def plan(
        self,
        model: ModelArrays,
        roles: dict[str, str],
        secure_sum: SecureSum,
        senders: int,
        *,
        is_private: bool,
    ) -> bytes:
        """Gives the plan for replies to this model."""
        tensors = model.tensors
        if others := model.items.keys() - tensors.keys():
            raise Error(f"array {min(others)!r} is not a dense tensor, so it cannot be summed")
        values = sum(each.size for each in tensors.values())
        cap = self._budget.cap(WORD_BYTES * values)
        is_same = (_layout(tensors), is_private) == (_layout(self._model), self._is_private)
        if self._planner is None or not is_same:
            self._planner = SumPlanner(
                tensors,
                max_words=None if cap is None else max(cap // WORD_BYTES - 1, 0),
                roles={**dict.fromkeys(find_statistics(tensors), "buffer"), **roles},
                is_private=is_private,
            )
        elif self._has_finished:
            # The strategy has added its momentum or its noise, and the nodes are about to see that.
            self._planner.observe({n: _change(tensors[n], v) for n, v in self._model.items()})
        self._model, self._is_private, self._has_finished = tensors, is_private, False
        self._updates = {name for name, role in roles.items() if role in UPDATE_ROLES}
        try:
            return self._planner.plan(senders, secure_sum.max_word(senders))
        except BudgetTooSmall as error:
            needed = WORD_BYTES * (error.minimum + 1)
            raise BudgetTooSmall(
                f"the uplink: its cap is {cap} bytes, but a summable reply takes at least "
                f"{needed}, which is a ratio of {WORD_BYTES * values / needed:.1f}",
                needed,
            ) from None

    def finish(self, total: npt.NDArray[np.int64], share_kept: float) -> Summed:
        """Decodes the sum. Its last word counts the nodes that have seen an overshoot.

        While that is damped, the projected updates are shortened too. Directions come a round late,
        which with server momentum is enough to make the model swing, even with no residual.
        """
        if self._planner is None:
            raise Error("no plan has been made")
        mean, _, clipped = self._planner.finish(total[:-1])
        self._has_finished = True
        for values in mean.values() if self._budget.is_set else ():
            values *= share_kept if values.ndim > 1 else 1
        models = {
            name: _moved(np.zeros_like(start) if name in self._updates else start, mean.pop(name))
            for name, start in self._model.items()
        }
        return Summed(models, None if self._is_private else clipped, int(total[-1]))


def _layout(model: Tensors) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, values.shape) for name, values in model.items()]


def _change(values: Values, start: Values) -> Values:
    with np.errstate(invalid="ignore", over="ignore"):
        change = np.asarray(np.subtract(values, start, dtype=np.float64), np.float32)
    return np.asarray(np.nan_to_num(change, posinf=0, neginf=0))


def _moved(start: Values, change: Values) -> Values:
    """Integers come out as float64, as they do from SecAgg+ alone."""
    dtype = compute_dtype(start.dtype) if is_float(start) else np.dtype(np.float64)
    return np.asarray(cast(start, dtype) + change, dtype)
