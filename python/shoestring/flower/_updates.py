"""Nodes' updates on the server. They stay packets until a strategy reads them."""

import math
import threading
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from flwr.common import Array

import shoestring
from shoestring import Aggregator, CorruptPacket, Error, NonFinite, Sparse, WrongBase
from shoestring.flower._cargo import Cargo, Item, unpack_exactly
from shoestring.flower._offer import Offer, blend
from shoestring.flower._parcel import Answer
from shoestring.flower._records import Tensors
from shoestring.flower._twins import gap, is_float

_EXACT_ROOM = 64 << 20  # bytes that a reply may decode to, however small it and the model are


class Clipping(NamedTuple):
    """The bound to which a node has clipped its update, and the tensors that it does not cover."""

    norm: float
    exempt: tuple[str, ...] = ()


class Update:
    """One node's reply, checked and counted in `mean`. Raises `Error` if it cannot be used."""

    def __init__(
        self, note: Answer, data: bytes, offer: Offer, clipping: Clipping | None, mean: "Mean"
    ) -> None:
        self.offer, self.mean = offer, mean
        self.packet, self._exact = note.split(data)
        self._note, self._clipping = note, clipping
        exact = self._unpack_exact()
        _check_finite(exact)
        self.names = self._names_in_packet()
        cargo = note.cargo({name: offer.base[name] for name in self.names}, exact)
        if len(cargo.items) != len(self.names) + len(exact):
            raise CorruptPacket("the note leaves out some of the packets' tensors")
        self.keys = cargo.keys()
        self.is_plain = bool(self.names) and self.keys == self.names and not exact
        self.scale = self._scale_within(clipping, exact) if clipping and self.packet else 1.0

    def arrays(self) -> dict[str, Array]:
        """Decodes the reply."""
        decoded = shoestring.unpack(self.packet, self.offer.base) if self.packet else {}
        exempt = self._clipping.exempt if self._clipping else ()
        settled = self.offer.settle(decoded, self.scale, exempt)
        return self._note.cargo(settled, self._unpack_exact()).arrays()

    def _unpack_exact(self) -> dict[str, Item]:
        model = sum(values.nbytes for values in self.offer.base.values())
        return unpack_exactly(self._exact, _EXACT_ROOM + 8 * (model + len(self._exact)))

    def _names_in_packet(self) -> list[str]:
        if not self.packet:
            return []
        info = shoestring.inspect(self.packet, self.offer.base)
        if info.base_fingerprint is None:
            raise WrongBase("the packet is not a difference from the server's model")
        for entry in info.entries:
            twin = self.offer.base.get(str(entry.name))
            fits = twin is not None and (twin.dtype.name, twin.shape) == (entry.dtype, entry.shape)
            if not fits or entry.codec == "sparse":
                raise Error(f"tensor {entry.name!r} is not a difference from the server's model")
        return [str(entry.name) for entry in info.entries]

    def _scale_within(self, clipping: Clipping, exact: dict[str, Item]) -> float:
        """Rounding and the residual can carry a clipped update past its bound again."""
        decoded = shoestring.unpack(self.packet, self.offer.base)
        fixed = Cargo("named", exact).tensors
        for name in clipping.exempt:
            decoded.pop(name, None)
            fixed.pop(name, None)
        spent = gap(fixed, {name: np.zeros_like(values) for name, values in fixed.items()})
        room = math.sqrt(max(clipping.norm**2 - spent**2, 0))
        length = gap(decoded, self.offer.base)
        return 1.0 if length <= room else max(room / length, 1e-30)


class _Share(NamedTuple):
    """The updates that have one base."""

    aggregator: Aggregator
    weights: list[float]
    scaled_weights: list[float]


class Mean:
    """The weighted mean of updates. Checking one means decoding it, so it is added at once."""

    def __init__(self) -> None:
        self._shares: dict[Offer, _Share] = {}
        self._counted: Counter[tuple[int, float]] = Counter()
        self._lock = threading.Lock()

    def add(self, update: Update, weight: float) -> None:
        """Raises `Error` and counts nothing if the packet is bad. A weight of 0 only checks it."""
        with self._lock:
            if update.packet:
                if update.offer not in self._shares:
                    self._shares[update.offer] = _Share(Aggregator(update.offer.base), [], [])
                share = self._shares[update.offer]
                share.aggregator.add(update.packet, weight * update.scale)
                share.weights.append(weight)
                share.scaled_weights.append(weight * update.scale)
            self._counted[id(update), weight] += 1

    def take(self, weighted: list[tuple[Update, float]]) -> Tensors:
        """Gives the mean of these plain updates, and frees the sums."""
        names, total = weighted[0][0].names, sum(weight for _, weight in weighted)
        if self._counted != Counter((id(update), weight) for update, weight in weighted):
            self.clear()  # The strategy has dropped or reweighted some.
            for update, weight in weighted:
                self.add(update, weight)

        means = []
        while self._shares:
            offer, (aggregator, weights, scaled_weights) = self._shares.popitem()
            if sum(scaled_weights) > 0:
                mean = aggregator.finish()
                del aggregator  # Its sums are twice the model.
                scale = sum(scaled_weights) / sum(weights)
                mean = offer.settle({name: mean[name] for name in names}, scale)
                means.append((mean, sum(weights) / total))
        self.clear()
        if len(means) == 1:
            return means[0][0]
        return {name: blend([(mean[name], share) for mean, share in means]) for name in names}

    def clear(self) -> None:
        """Frees the sums."""
        self._shares.clear()
        self._counted.clear()


def mean_of(replies: Iterable[tuple[Update | None, float]]) -> Tensors | None:
    """Gives None unless all are packets of the same tensors, and weigh something."""
    weighted: list[tuple[Update, float]] = []
    for update, weight in replies:
        if update is None or not update.is_plain or not 0 <= weight < math.inf:
            return None
        weighted.append((update, weight))
    if len({tuple(u.names) for u, _ in weighted}) != 1 or not any(w for _, w in weighted):
        return None
    return weighted[0][0].mean.take(weighted)


def _check_finite(items: dict[str, Item]) -> None:
    for name, item in items.items():
        values = item.values if isinstance(item, Sparse) else item
        if isinstance(values, np.ndarray) and is_float(values) and not np.isfinite(values).all():
            raise NonFinite(f"tensor {name!r} holds a NaN or an infinity")
