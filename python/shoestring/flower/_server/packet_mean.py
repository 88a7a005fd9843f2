"""The weighted mean of the replies' lossy tensors, taken straight from their packets."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shoestring import Aggregator
from shoestring._numerics import average
from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.reply_layout import ReplyLayout
from shoestring.flower._wire.tensors import Tensors


class _Sum(NamedTuple):
    """The sum of the replies that have one base and one layout."""

    layout: ReplyLayout
    aggregator: Aggregator
    weights: list[float]


class PacketMean:
    """Sums each reply as it arrives, since checking a lossy packet takes as long as adding it.

    Args:
        is_common_model: Whether all nodes were sent one model. If not, packets are only checked.
    """

    def __init__(self, is_common_model: bool) -> None:
        self._is_common_model = is_common_model
        self._sums: dict[UplinkBase, _Sum] = {}  # one for each downlink budget
        self._summed: Counter[tuple[PackedReply, float]] = Counter()
        self._lock = threading.Lock()  # The legacy API takes replies on several threads.

    def add(self, reply: PackedReply, weight: float) -> None:
        """Adds the reply's lossy packet, or raises `Error` and adds nothing if that is bad."""
        base, layout = reply.base, reply.layout
        if not layout.lossy:
            return
        with self._lock:
            if self._is_common_model and base not in self._sums:
                self._sums[base] = _Sum(layout, Aggregator(base.lossy_base(layout)), [])
            if (total := self._sums.get(base)) is None or total.layout is not layout:
                Aggregator(base.lossy_base(layout)).add(reply.lossy_packet, 0)
                return
            total.aggregator.add(reply.lossy_packet, weight)
            total.weights.append(weight)
            self._summed[reply, weight] += 1

    def finish(self, replies: Sequence[PackedReply], weights: Sequence[float]) -> Tensors:
        """Gives the mean of these replies' lossy tensors, and frees the sums.

        It gives no tensors if the packets cannot be averaged, as when the replies differ in layout.
        """
        if not (self._is_common_model and _can_average(replies, weights)):
            self.clear()
            return {}
        weighted = list(zip(replies, weights, strict=True))
        if self._summed != Counter(weighted):  # Some have been dropped or reweighted.
            self.clear()
            for reply, weight in weighted:
                self.add(reply, weight)

        means, shares = [], []
        while self._sums:
            base, (layout, aggregator, own_weights) = self._sums.popitem()
            if sum(own_weights) > 0:
                mean = aggregator.finish()
                del aggregator  # Its sums are twice the model.
                means.append(base.rebase(mean, layout))
                shares.append(sum(own_weights) / sum(weights))
        self.clear()
        if len(means) == 1:
            return means[0]
        return {name: average([mean[name] for mean in means], shares) for name in means[0]}

    def clear(self) -> None:
        """Frees the sums."""
        self._sums.clear()
        self._summed.clear()


def _can_average(replies: Sequence[PackedReply], weights: Sequence[float]) -> bool:
    if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        return False
    first = replies[0]
    layouts: dict[UplinkBase, ReplyLayout] = {}  # A sum takes only one layout object.
    return bool(first.layout.lossy) and all(
        reply.keys == first.keys
        and reply.layout == first.layout
        and reply.layout is layouts.setdefault(reply.base, reply.layout)
        for reply in replies
    )
