"""The downlink to all nodes that share a model and a budget, and so a replica."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

import shoestring
from shoestring import BudgetTooSmall, Publisher
from shoestring._arguments import Effort
from shoestring.flower._cargo import Form
from shoestring.flower._offer import Offer
from shoestring.flower._records import Tensors
from shoestring.flower._twins import gap, is_same_list, twins_in


class Budget(NamedTuple):
    """One direction's cap for one node. With neither field, models travel exactly."""

    ratio: float | None
    max_bytes: int | None


class Stream:
    """Publishes the strategy's model, which stays exact, so a patch has what earlier ones missed.

    Attributes:
        token: Tells this stream from any other.
        error: The length of what the latest patch lacks, over that of what it was to carry.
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
        self._form, self._budget, self._effort = form, budget, effort
        # Replies may be gradients, but what goes down is the model.
        self._roles = {name: role for name, role in roles.items() if role != "gradient"}
        self._start(first)
        self._published = self._publisher.fingerprint
        self._detour: tuple[Publisher, bytes] | None = None
        self._offers: weakref.WeakSet[Offer] = weakref.WeakSet()

    @property
    def fingerprint(self) -> str:
        """The replica's."""
        return self._publisher.fingerprint

    @property
    def names(self) -> list[str]:
        """Of the replica's tensors, in order."""
        return list(self._replica)

    def suits(self, form: Form, model: Tensors) -> bool:
        """Whether the model can follow the earlier ones."""
        return form == self._form and (form != "list" or is_same_list(model, self._replica))

    def publish(self, model: Tensors) -> None:
        """Moves the replica towards the model, unless that is the one last published."""
        twins = twins_in(model, self._replica, counters=self._buffers)
        fingerprint = shoestring.fingerprint({**model, **twins})
        if fingerprint == self._published:
            return
        for offer in self._offers:  # A strategy has kept replies that it is yet to read.
            offer.copy_base()
        self._offers.clear()
        if twins:
            self._patch(twins)
        self._published, self._detour = fingerprint, None
        if newcomers := {name: values for name, values in model.items() if name not in twins}:
            self._detour = self._publisher, shoestring.pack(newcomers, extras={"adds": True})
            self._start({**self._replica, **newcomers})

    def catch_up(self, held: str | None) -> list[bytes]:
        """As `Publisher.catch_up`. A packet with the extra "adds" brings new tensors."""
        if self._detour is None or held in (None, self.fingerprint):
            return self._publisher.catch_up(held)
        earlier, newcomers = self._detour
        return [*earlier.catch_up(held), newcomers]

    def offer(self, model: Tensors, roles: Mapping[str, str], is_lossy: bool) -> Offer:
        """Gives what it takes to read the replies to this model."""
        roles = {**dict.fromkeys(self._buffers, "buffer"), **roles}
        offer = Offer(model, self._replica, roles, is_lossy)
        self._offers.add(offer)
        return offer

    def _start(self, replica: Tensors) -> None:
        roles = {name: role for name, role in self._roles.items() if name in replica}
        ratio, max_bytes = self._budget
        self._publisher = Publisher(
            replica, ratio=ratio, max_bytes=max_bytes, effort=self._effort, roles=roles
        )
        self._replica: Tensors = self._publisher._view()
        # The roles that the core gives by default show in any packet.
        unchanged = shoestring.pack(replica, replica, roles=roles)
        entries = shoestring.inspect(unchanged, replica).entries
        self._buffers = {str(entry.name) for entry in entries if entry.role == "buffer"}

    def _patch(self, twins: Tensors) -> None:
        change = gap(twins, self._replica)
        try:
            self._publisher.publish(twins)
        except BudgetTooSmall as error:
            raise BudgetTooSmall(f"the downlink: {error}", error.minimum) from None
        self.error = gap(twins, self._replica) / change if change else 0.0
