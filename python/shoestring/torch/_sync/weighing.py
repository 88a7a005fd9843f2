"""How much each rank's move counts at a meeting of DiLoCo."""

import math
import struct
from collections.abc import Sequence

import torch

from shoestring import Error, NonFinite, _core
from shoestring.torch._sync.channel import Channel
from shoestring.torch._sync.reducer import Reducer
from shoestring.torch._sync.stats import report_left_out

_REPORT = struct.Struct("<ff?")  # as `shoestring::Report`


class Weighing:
    """Judges each cohort apart, so that its copies within a site fare alike.

    Attributes:
        left_out: The meetings in which this rank's move has not counted.
    """

    def __init__(self, reducer: Reducer, channel: Channel) -> None:
        self._reducer, self._channel, self.left_out = reducer, channel, 0
        self._histories = [_core.SizeHistory(0) for _ in reducer.cohorts]

    def scale_moves(self, steps: int, samples: float | None) -> None:
        """Makes the plain mean of the reducer's values the weighted one."""
        ranks, is_left_out = self._channel.ranks, False
        for names, history in zip(self._reducer.cohorts, self._histories, strict=True):
            moves = [self._reducer.values[name] for name in names]
            size = _size_of(moves) / steps
            own = _REPORT.pack(steps * samples if samples else 1, size, history.is_sudden(size))
            sizes = [len(own)] * ranks
            reports = self._channel.all_to_all(own * ranks, sizes, sizes).tobytes()
            everyones = list(_REPORT.iter_unpack(reports))
            if any(math.isnan(other) for _, other, _ in everyones):
                raise NonFinite("the parameters of some rank hold a NaN or an infinity")
            share = _core.shares_for(everyones)[self._channel.rank]
            if share:
                history.note(size)
            is_left_out |= not share
            for move in moves if not math.isclose(share * ranks, 1, rel_tol=1e-6) else ():
                move.mul_(share * ranks)
        if is_left_out:
            self.left_out += 1
            report_left_out()

    def save(self) -> list[float]:
        """Gives each cohort's usual size."""
        return [history.usual for history in self._histories]

    def load(self, sizes: object) -> None:
        """Takes what `save` gave, perhaps for other cohorts."""
        if not isinstance(sizes, Sequence) or not all(isinstance(size, float) for size in sizes):
            raise Error("the state dict has no sound sizes")
        padded = [*sizes, *[0.0] * len(self._histories)]
        self._histories = [_core.SizeHistory(size) for size in padded[: len(self._histories)]]


def _size_of(moves: Sequence[torch.Tensor]) -> float:
    energy = sum(float(torch.linalg.vector_norm(move)) ** 2 for move in moves)
    return math.sqrt(energy / max(sum(move.numel() for move in moves), 1))
