"""The weighted mean of the tensors that have come within a budget, from their packets."""

import math
import threading
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shoestring import Aggregator
from shoestring.flower._server.packed_reply import PackedReply
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.records import Tensors, Values
from shoestring.flower._wire.reply_layout import ReplyLayout


class _Share(NamedTuple):
    """The updates that have one base."""

    layout: ReplyLayout
    aggregator: Aggregator
    weights: list[float]


class PacketMean:
    """Checking a lossy packet means decoding it, so it is added at once.

    Args:
        is_shared: Whether all nodes were sent one model. If not, packets are only checked.
    """

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._shares: dict[UplinkBase, _Share] = {}
        self._counted: Counter[tuple[int, float]] = Counter()
        self._lock = threading.Lock()

    def add(self, update: PackedReply, weight: float) -> None:
        """Raises `Error` and counts nothing if the packet is bad."""
        offer, layout = update.offer, update.layout
        if not layout.lossy:
            return
        with self._lock:
            if self._is_shared and offer not in self._shares:
                self._shares[offer] = _Share(layout, Aggregator(offer.lossy_base(layout)), [])
            if (share := self._shares.get(offer)) is None or share.layout is not layout:
                Aggregator(offer.lossy_base(layout)).add(update.packet, 0)
                return
            share.aggregator.add(update.packet, weight)
            share.weights.append(weight)
            self._counted[id(update), weight] += 1

    def take(self, weighted: list[tuple[PackedReply, float]]) -> Tensors:
        """Gives the mean of these like updates, or else nothing, and frees the sums."""
        if not self._is_shared:
            return {}
        if self._counted != Counter((id(update), weight) for update, weight in weighted):
            self.clear()  # The strategy has dropped or reweighted some.
            for update, weight in weighted:
                self.add(update, weight)

        means, total = [], sum(weight for _, weight in weighted)
        while self._shares:
            offer, (layout, aggregator, weights) = self._shares.popitem()
            if sum(weights) > 0:
                mean = aggregator.finish()
                del aggregator  # Its sums are twice the model.
                means.append((offer.settle(mean, layout), sum(weights) / total))
        self.clear()
        if len(means) == 1:
            return means[0][0]
        return {name: _blend([(m[name], share) for m, share in means]) for name in means[0][0]}

    def clear(self) -> None:
        """Frees the sums."""
        self._shares.clear()
        self._counted.clear()


class Reply(NamedTuple):
    """An update that no strategy has read, and the mean that it is counted in."""

    update: PackedReply
    mean: PacketMean


def mean_of(replies: Iterable[tuple[Reply | None, float]]) -> Tensors:
    """Gives the mean of the lossy tensors, if all replies are unread and alike, or else nothing.

    What it leaves out is for the strategy's own code to average.
    """
    unread, weighted = None, []
    for unread, weight in replies:
        if unread is None or not unread.update.layout.lossy or not 0 <= weight < math.inf:
            return {}
        weighted.append((unread.update, weight))
    if unread is None or not any(weight for _, weight in weighted):
        return {}
    last = unread.update
    layouts: dict[UplinkBase, ReplyLayout] = {}
    for update, _ in weighted:
        layout = layouts.setdefault(update.offer, update.layout)
        if update.keys != last.keys or update.layout is not layout or layout != last.layout:
            return {}
    return unread.mean.take(weighted)


def _blend(terms: list[tuple[Values, float]]) -> Values:
    """Gives a weighted sum in the first term's dtype. Shares add up to 1."""
    first = terms[0][0]
    total = np.zeros(first.shape, np.promote_types(first.dtype, np.float32))
    for values, share in terms:
        total += values.astype(total.dtype) * share
    return total.astype(first.dtype, copy=False)
