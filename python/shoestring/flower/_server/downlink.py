"""The downlink to all nodes that share a model and a budget, and so a replica."""

import re
import weakref
from collections.abc import Mapping

import numpy as np

import shoestring
from shoestring import BudgetTooSmall, Publisher
from shoestring._arguments import Effort
from shoestring._core import Budget
from shoestring._store.layout import Hop, choose_route
from shoestring.flower._server.buffers import find_statistics, find_variances, is_unset
from shoestring.flower._server.first_copy import (
    Copier,
    FirstCopy,
    Packets,
    pack_exact_copy,
    put_twins_first,
)
from shoestring.flower._server.uplink_base import UplinkBase
from shoestring.flower._wire.model_arrays import Form
from shoestring.flower._wire.tensors import (
    Tensors,
    Values,
    are_comparable,
    cast,
    compute_dtype,
    is_finite,
    is_float,
    is_same_list,
)

_MAX_PATCHES = 64  # that are kept for nodes that have missed rounds


class DownlinkStream:
    """Makes the patches by which the nodes' replica follows the strategy's model.

    That model stays exact, so each patch also carries what earlier ones missed.

    Attributes:
        id: Tells this stream from any other.
        replica: What the nodes hold. Each `publish` changes it.
        error: The norm of what the latest patch lacks, over that of the change it was to carry.
        statistics: The tensors that are running statistics or an observer's.
        variances: The running variances among them.
        magnitudes: The tensors whose error is relative to each value, such as second moments.
        copier: Makes the lossy copies, for nodes that hold no replica.
    """

    def __init__(
        self,
        stream_id: str,
        form: Form,
        first: Tensors,
        base: Tensors,
        budget: Budget,
        effort: Effort,
        roles: Mapping[str, str],
    ) -> None:
        self.id = stream_id
        self.error = 0.0
        self.statistics, self.variances = find_statistics(first), find_variances(first)
        self.magnitudes: set[str] = set()
        self._form, self._budget, self._effort = form, budget, effort
        # Replies may be gradients, but what goes down is the model.
        self._roles = {name: role for name, role in roles.items() if role != "gradient"}
        self._base, self.copier = base, Copier(budget, effort)
        self._published = shoestring.fingerprint(first)
        self._origin: tuple[int | None, Packets] | None = None  # the first replica, and its packets
        if budget.is_set:
            copy = self.copier.pack(first, base, self._all_roles(), is_kept=True)
            self._start_publisher(copy.tensors)
            self._origin, self.error = (_number(self.fingerprint), copy.packets), copy.error
        else:
            self._start_publisher(put_twins_first(first, base))
        # The publisher's own history would end whenever a tensor changes its shape or dtype.
        self._history: dict[Hop, bytes] = {}  # the oldest first
        self._copies: dict[bool, FirstCopy] = {}  # of the latest model, by `may_use_base`
        self._uplink_bases: weakref.WeakSet[UplinkBase] = weakref.WeakSet()

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the replica."""
        return self._publisher.fingerprint

    def can_patch_to(self, form: Form, model: Tensors) -> bool:
        """Whether the model has the earlier ones' form, and as a list their positions too."""
        return form == self._form and (form != "list" or is_same_list(model, self.replica))

    def publish(self, model: Tensors, fingerprint: str) -> None:
        """Moves the replica towards the model, unless that is the one last published."""
        if fingerprint == self._published:
            return
        for base in self._uplink_bases:  # Replies that are still packed need the old replica.
            base.copy_replica()
        self._uplink_bases.clear()
        candidates = {name: self._match_replica(name, values) for name, values in model.items()}
        matched = {name: values for name, values in candidates.items() if values is not None}
        if matched:
            self._patch(matched)
        if unmatched := {name: values for name, values in model.items() if name not in matched}:
            self._add(unmatched)
        self._published = fingerprint
        self._copies.clear()
        self.copier.note_result(model)

    def catch_up(self, held: str | None, may_use_base: bool) -> Packets:
        """Gives the packets for a node whose replica has the fingerprint `held`, or that has none.

        They are those that it has missed, or an exact copy of the replica if that is smaller.
        """
        route = self._find_route(held, may_use_base)
        if route is not None and (len(route.items) <= 1 or self.is_at_origin(may_use_base)):
            return route
        exact = pack_exact_copy(self.replica, self._base if may_use_base else {})
        return exact if route is None or exact.nbytes < route.nbytes else route

    def most_bytes_for(self, held: str | None, may_use_base: bool) -> int:
        """Gives a bound on the size of what `catch_up` gives, without packing anything."""
        route, whole = self._find_route(held, may_use_base), _count_bytes(self.replica)
        return whole if route is None else min(route.nbytes, whole)

    def is_at_origin(self, may_use_base: bool) -> bool:
        """Whether the replica is still the first copy, and a node can read that."""
        return not self._history and self._find_route(None, may_use_base) is not None

    def copy(self, model: Tensors, may_use_base: bool) -> FirstCopy:
        """Gives a lossy copy of the model that was last published."""
        if may_use_base not in self._copies:
            matched = {name: self._match_replica(name, values) for name, values in model.items()}
            model = model | {name: v for name, v in matched.items() if v is not None}
            base = self._base if may_use_base else {}
            self._copies[may_use_base] = self.copier.pack(model, base, self._all_roles())
        return self._copies[may_use_base]

    def lend_replica(self, base: UplinkBase) -> None:
        """Has a base that views the replica take a copy before the replica changes."""
        self._uplink_bases.add(base)

    def _find_route(self, held: str | None, may_use_base: bool) -> Packets | None:
        """Gives the patches from a node's replica, or else the first copy and those since."""
        starts = [(_number(held), Packets([]))] if held is not None else []
        if self._origin is not None and (may_use_base or not self._origin[1].has_base):
            starts.append(self._origin)
        for start, first in starts:
            hops = choose_route([*self._history], start, int(self.fingerprint, 16))
            if hops is not None:
                return first._replace(items=[*first.items, *(self._history[hop] for hop in hops)])
        return None

    def _all_roles(self) -> dict[str, str]:
        return {**dict.fromkeys(self.statistics, "buffer"), **self._roles}

    def _match_replica(self, name: str, values: Values) -> Values | None:
        """Gives the values in the replica's dtype, or None if they must travel whole.

        Flower's strategies drift to float64. Under a budget the replica keeps its dtype, and nodes
        widen it.
        """
        held = self.replica.get(name)
        if held is None or held.shape != values.shape:
            return None
        if not self._budget.is_set:
            return values if values.dtype == held.dtype else None
        if values.size > 1 and is_unset(held) and not is_unset(values):
            return None  # It would travel exactly, and might not fit the cap.
        if values.dtype == held.dtype:
            return values
        if not is_float(values) or not are_comparable(values.dtype, held.dtype):
            return None
        narrowed = cast(values, held.dtype)
        if is_float(held):
            is_wider = values.itemsize > held.itemsize and compute_dtype(held.dtype) == held.dtype
            return narrowed if is_wider and is_finite(narrowed) == is_finite(values) else None
        # A mean of equal integers is off by rounding alone. Any more, and they are not integers.
        return narrowed if np.allclose(narrowed, values, rtol=1e-12, atol=1e-6) else None

    def _start_publisher(self, replica: Tensors) -> None:
        self._publisher = Publisher(
            replica,
            ratio=self._budget.ratio,
            max_bytes=self._budget.max_bytes,
            effort=self._effort,
            roles={name: role for name, role in self._all_roles().items() if name in replica},
            history=0,
        )
        self.replica: Tensors = self._publisher._view()

    def _patch(self, tensors: Tensors) -> None:
        before = self.fingerprint
        try:
            patch = self._publisher.publish(tensors)
        except BudgetTooSmall as error:
            raise BudgetTooSmall(f"the downlink: {error}", error.minimum) from None
        self._add_to_history(before, patch)
        entries = zip(self.replica, shoestring.inspect(patch).entries, strict=True)
        self.magnitudes |= {name for name, entry in entries if entry.codec.startswith("log+")}
        self.error = self._publisher.error

    def _add(self, tensors: Tensors) -> None:
        """Puts tensors in the replica whole. Their packet names the replica that it adds to."""
        before = self.fingerprint
        packet = shoestring.pack(tensors, extras={"adds_to": before})
        if self._form != "list":  # A list's were found at the start, by their neighbours.
            self.statistics |= find_statistics(tensors)
            self.variances |= find_variances(tensors)
        self._start_publisher({**self.replica, **tensors})
        self._add_to_history(before, packet)

    def _add_to_history(self, before: str, packet: bytes) -> None:
        history = self._history
        hop = Hop(0, int(before, 16), int(self.fingerprint, 16), len(packet))
        history.pop(hop, None)
        history[hop] = packet
        room = _count_bytes(self.replica)
        # The latest round has a patch, and may have a packet of new tensors.
        while len(history) > _MAX_PATCHES or (
            len(history) > 2 and sum(hop.nbytes for hop in history) > room
        ):
            del history[next(iter(history))]


def _count_bytes(tensors: Tensors) -> int:
    return sum(values.nbytes for values in tensors.values())


def _number(fingerprint: str) -> int | None:
    """A node may send any text."""
    return int(fingerprint, 16) if re.fullmatch("[0-9a-f]{16}", fingerprint) else None
