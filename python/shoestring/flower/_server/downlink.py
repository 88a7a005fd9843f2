"""The downlink to all nodes that share a model and a budget, and so a replica."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import shoestring
from shoestring import BudgetTooSmall, Publisher
from shoestring._arguments import Effort
from shoestring.flower._server.buffers import is_unset, statistics_in, variances_in
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.model_arrays import Form
from shoestring.flower._wire.records import Tensors, Values
from shoestring.flower._wire.tensors import (
    are_comparable,
    at_most_one,
    cast,
    gap,
    is_finite,
    is_float,
    is_fraction,
    is_same_list,
    wide,
)

_MOST_PATCHES = 64  # that are kept for nodes that have missed rounds


class Budget(NamedTuple):
    """One direction's cap for one node. With neither field, models travel exactly."""

    ratio: float | None
    max_bytes: int | None

    @property
    def is_lossy(self) -> bool:
        """Whether there is a cap."""
        return self.ratio is not None or self.max_bytes is not None


class DownlinkStream:
    """Publishes the strategy's model, which stays exact, so a patch has what earlier ones missed.

    Attributes:
        token: Tells this stream from any other.
        replica: What the nodes hold. Each `publish` changes it.
        error: The length of what the latest patch lacks, over that of what it was to carry.
        statistics: The tensors that are running statistics or an observer's.
        variances: The running variances among them.
        magnitudes: Those that the replica may be a factor off from, such as second moments.
    """

    def __init__(
        self,
        token: str,
        form: Form,
        first: Tensors,
        budget: Budget,
        effort: Effort,
        roles: Mapping[str, str],
    ) -> None:
        self.token = token
        self.error = 0.0
        self.statistics, self.variances = statistics_in(first), variances_in(first)
        self.magnitudes: set[str] = set()
        self._form, self._budget, self._effort = form, budget, effort
        # Replies may be gradients, but what goes down is the model.
        self._roles = {name: role for name, role in roles.items() if role != "gradient"}
        self._start(first)
        self._published = self.fingerprint
        # The publisher's own history would end whenever a tensor changes its shape or dtype.
        self._history: deque[tuple[str, bytes]] = deque()  # each packet, after what it patches
        self._full_size: int | None = None
        self._offers: weakref.WeakSet[UplinkBase] = weakref.WeakSet()

    @property
    def fingerprint(self) -> str:
        """The replica's."""
        return self._publisher.fingerprint

    def suits(self, form: Form, model: Tensors) -> bool:
        """Whether the model can follow the earlier ones."""
        return form == self._form and (form != "list" or is_same_list(model, self.replica))

    def publish(self, model: Tensors, fingerprint: str) -> None:
        """Moves the replica towards the model, unless that is the one last published."""
        if fingerprint == self._published:
            return
        for offer in self._offers:  # A strategy has kept replies that it is yet to read.
            offer.copy_base()
        self._offers.clear()
        twins = {n: twin for n, v in model.items() if (twin := self._as_twin(n, v)) is not None}
        if twins:
            self._patch(twins)
        if newcomers := {name: values for name, values in model.items() if name not in twins}:
            self._add(newcomers)
        self._published, self._full_size = fingerprint, None

    def catch_up(self, held: str | None) -> list[bytes]:
        """As `Publisher.catch_up`. A packet with the extra "adds_to" brings new tensors."""
        if held == self.fingerprint:
            return []
        missed: list[bytes] = []
        for before, packet in reversed(self._history):
            missed.insert(0, packet)
            if before == held:
                break
        else:
            return self._publisher.catch_up(None)
        if len(missed) == 1:
            return missed
        if self._full_size is None:
            self._full_size = sum(map(len, self._publisher.catch_up(None)))
        is_smaller = sum(map(len, missed)) <= self._full_size
        return missed if is_smaller else self._publisher.catch_up(None)

    def fractions(self, model: Tensors) -> set[str]:
        """Gives the tensors that lie from 0 to 1 in the model, and that a patch took past 1."""
        return {
            name
            for name, values in (model.items() if self._budget.is_lossy else ())
            if is_fraction(values) and self.replica[name].max() > 1
        }

    def offer(
        self, model: Tensors, fractions: set[str], statistics: set[str], share_kept: float
    ) -> UplinkBase:
        """Gives what it takes to read the replies to this model."""
        offer = UplinkBase(model, at_most_one(self.replica, fractions), statistics, share_kept)
        self._offers.add(offer)
        return offer

    def _as_twin(self, name: str, values: Values) -> Values | None:
        """Gives None for a tensor that must travel whole.

        Flower's strategies drift to float64. Under a budget the replica keeps its dtype, and nodes
        widen it.
        """
        held = self.replica.get(name)
        if held is None or held.shape != values.shape:
            return None
        if not self._budget.is_lossy:
            return values if values.dtype == held.dtype else None
        if values.size > 1 and is_unset(held) and not is_unset(values):
            return None  # It would travel exactly, and might not fit the cap.
        if values.dtype == held.dtype:
            return values
        if not is_float(values) or not are_comparable(values.dtype, held.dtype):
            return None
        twin = cast(values, held.dtype)
        if is_float(held):
            is_wider = values.itemsize > held.itemsize and wide(held.dtype) == held.dtype
            return twin if is_wider and is_finite(twin) == is_finite(values) else None
        # A mean of equal integers is off by rounding alone. Any more, and they are not integers.
        return twin if np.allclose(twin, values, rtol=1e-12, atol=1e-6) else None

    def _start(self, replica: Tensors) -> None:
        roles = {**dict.fromkeys(self.statistics, "buffer"), **self._roles}
        self._publisher = Publisher(
            replica,
            ratio=self._budget.ratio,
            max_bytes=self._budget.max_bytes,
            effort=self._effort,
            roles={name: role for name, role in roles.items() if name in replica},
            history=0,
        )
        self.replica: Tensors = self._publisher._view()

    def _patch(self, twins: Tensors) -> None:
        change, before = gap(twins, self.replica), self.fingerprint
        try:
            patch = self._publisher.publish(twins)
        except BudgetTooSmall as error:
            raise BudgetTooSmall(f"the downlink: {error}", error.minimum) from None
        self._remember(before, patch)
        entries = zip(self.replica, shoestring.inspect(patch).entries, strict=True)
        self.magnitudes |= {name for name, entry in entries if entry.codec.startswith("log+")}
        self.error = gap(twins, self.replica) / change if change else 0.0

    def _add(self, newcomers: Tensors) -> None:
        before = self.fingerprint
        packet = shoestring.pack(newcomers, extras={"adds_to": before})
        if self._form != "list":  # There all were seen at the start, beside their neighbours.
            self.statistics |= statistics_in(newcomers)
            self.variances |= variances_in(newcomers)
        self._start({**self.replica, **newcomers})
        self._remember(before, packet)

    def _remember(self, before: str, packet: bytes) -> None:
        history = self._history
        history.append((before, packet))
        room = sum(values.nbytes for values in self.replica.values())
        # The latest round has a patch, and may have a packet of new tensors.
        while len(history) > _MOST_PATCHES or (
            len(history) > 2 and sum(len(kept) for _, kept in history) > room
        ):
            history.popleft()
