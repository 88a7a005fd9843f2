"""What the hook has learnt of how a program uses one parameter's gradient."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from shoestring import Error

SPIKE = 4.0  # A gradient of this many times the usual norm is from a bad batch.
_MEMORY = 0.9  # of the usual norm, from one step to the next
_LEEWAY = 1.5  # A gradient may be this far under the usual norm and still get its whole residual.


class Seen(IntEnum):
    """What has been seen to apply the gradient. The numbers are saved, and so permanent."""

    NOTHING = 0
    GUESSED = 1  # Nothing has been seen, so each backward pass was taken to have been applied.
    BY_HAND = 2  # The weights have changed with no optimizer.
    OPTIMIZER = 3  # One has stepped, but the gain has not shown yet.
    GAIN = 4


@dataclass
class History:
    """`gain` is the last factor from a backward pass to the optimizer, such as clipping's.

    `usual_norm` is that of this rank's gradient, times the gain.
    """

    seen: Seen = Seen.NOTHING
    gain: float = 1.0
    usual_norm: float = 0.0

    def share_to_offer(self, norm: float) -> float:
        """Gives the multiple of the residual that is to go along with a gradient of this norm."""
        if self.gain == 1:
            return 1.0
        # The last gain may not hold, as after a bad batch or a drop of the loss's scale. The
        # gradient's own norm then shows it.
        limit = _LEEWAY * norm / self.usual_norm if self.usual_norm else math.inf
        return math.copysign(min(1 / abs(self.gain), limit), self.gain)

    def share_within_spike(self, norm: float) -> float:
        """Gives the factor that would clip a bad batch's gradient, or 1 for any other."""
        limit = SPIKE * self.usual_norm
        return limit / norm if 0 < limit < norm else 1.0

    def note_norm(self, norm: float) -> None:
        """Takes that of a gradient as it was applied."""
        if 0 < norm < math.inf:
            self.usual_norm = max(norm, _MEMORY * self.usual_norm)

    def save(self) -> tuple[int, float, float]:
        """Gives plain numbers."""
        return int(self.seen), self.gain, self.usual_norm

    @classmethod
    def load(cls, name: str, saved: Any) -> "History":
        """Takes what `save` gave for the parameter of this name."""
        problem = Error(f"the state dict has no sound history of {name!r}")
        try:
            seen, gain, norm = saved
            history = cls(Seen(seen), float(gain), float(norm))
        except (TypeError, ValueError):
            raise problem from None
        if not (0 < abs(history.gain) < math.inf and 0 <= history.usual_norm < math.inf):
            raise problem
        return history
