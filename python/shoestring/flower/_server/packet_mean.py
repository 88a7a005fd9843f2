"""The weighted mean of the replies' lossy tensors, taken straight from their packets."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoestring import Aggregator
from shoestring._numerics import average
from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import Tensors, Values


class _Sum(NamedTuple):
    """The sum of the replies that have one base and one layout."""

    layout: ReplyLayout
    aggregator: Aggregator
    members: Counter[tuple[PackedReply, float]]  # with their weights


class _Part(NamedTuple):
    """The mean of such replies, and their total weight."""

    mean: Tensors
    layout: ReplyLayout
    weight: float


class PacketMean:
    """Sums each reply as it arrives, since checking a lossy packet takes as long as adding it.

    Args:
        is_common_model: Whether all nodes were sent one model. If not, packets are only checked.
    """

    def __init__(self, is_common_model: bool) -> None:
        self._is_common_model = is_common_model
        self._sums: dict[UplinkBase, _Sum] = {}  # of the first layout that each base has had
        self._lock = threading.Lock()  # The legacy API takes replies on several threads.

    def add(self, reply: PackedReply, weight: float) -> None:
        """Adds the reply's lossy packet, or raises `Error` and adds nothing if that is bad."""
        base, layout = reply.base, reply.layout
        if not layout.lossy:
            return
        with self._lock:
            if self._is_common_model and base not in self._sums:
                self._sums[base] = _Sum(layout, Aggregator(base.lossy_base(layout)), Counter())
            if (total := self._sums.get(base)) is None or total.layout is not layout:
                Aggregator(base.lossy_base(layout)).add(reply.lossy_packet, 0)
                return
            total.aggregator.add(reply.lossy_packet, weight)
            total.members[reply, weight] += 1

    def finish(self, replies: Sequence[PackedReply], weights: Sequence[float]) -> Tensors:
        """Gives the mean of these replies' lossy tensors, and frees the sums.

        It gives no tensors if the packets cannot be averaged, as when the replies differ in dtype.
        """
        if not (self._is_common_model and _can_average(replies, weights)):
            self.clear()
            return {}
        groups: dict[tuple[UplinkBase, int], list[tuple[PackedReply, float]]] = defaultdict(list)
        for reply, weight in zip(replies, weights, strict=True):
            groups[reply.base, id(reply.layout)].append((reply, weight))
        parts = [self._average(group) for group in groups.values() if any(w for _, w in group)]
        self.clear()
        model = replies[0].base.model
        return {name: _combine(name, parts, model.get(name)) for name in list(parts[0].mean)}

    def _average(self, group: list[tuple[PackedReply, float]]) -> _Part:
        base, layout = group[0][0].base, group[0][0].layout
        total = self._sums.get(base)
        if total is not None and total.layout is layout:
            del self._sums[base]
        if total is None or total.members != Counter(group):  # Some were dropped or reweighted.
            total = _Sum(layout, Aggregator(base.lossy_base(layout)), Counter())
            for reply, weight in group:
                total.aggregator.add(reply.lossy_packet, weight)
        mean = total.aggregator.finish()
        del total  # Its sums are twice the model.
        return _Part(base.rebase(mean, layout), layout, sum(weight for _, weight in group))

    def clear(self) -> None:
        """Frees the sums."""
        self._sums.clear()


def _combine(name: str, parts: list[_Part], whole: Values | None) -> Values:
    """Averages each value over the parts that have it. One that none has stays as it was."""
    means = [part.mean.pop(name) for part in parts]
    if whole is None or not any(name in part.layout.shapes for part in parts):
        return means[0] if len(parts) == 1 else average(means, [part.weight for part in parts])
    total, weights = np.zeros(whole.shape, np.result_type(means[0], float)), np.zeros(whole.shape)
    for part, mean in zip(parts, means, strict=True):
        part.layout.crop(name, total)[...] += part.weight * mean.astype(total.dtype)
        part.layout.crop(name, weights)[...] += part.weight
    result = np.zeros_like(total) if name in parts[0].layout.updates else whole.astype(total.dtype)
    return np.divide(total, weights, out=result, where=weights > 0).astype(means[0].dtype)


def _can_average(replies: Sequence[PackedReply], weights: Sequence[float]) -> bool:
    if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        return False
    first = replies[0]
    return bool(first.layout.lossy) and all(
        reply.keys == first.keys
        and reply.layout._replace(shapes=first.layout.shapes) == first.layout
        for reply in replies
    )
