"""Noticing that the first rank has come alone to a call that all ranks must make."""

import atexit
import itertools
import math
import time
from contextlib import suppress

import torch.distributed as dist

from shoestring import Error
from shoestring.torch._sync.gloo import store_of

_NUMBERS = itertools.count()
_POLL_SECONDS = 0.05


class RollCall:
    """The second rank posts how far it has come, and waits for no answer.

    So the first can tell a rank that is slow from one that has gone on, without a timeout.
    """

    def __init__(self) -> None:
        self._store, self._key = store_of(dist.group.WORLD), f"shoestring/roll/{next(_NUMBERS)}"
        self._rank, self._place, self._calls = dist.get_rank(), 0.0, 0
        self._called_at = 0.0  # the place of the last call
        self._post()
        atexit.register(self.close)

    def go_on(self) -> None:
        """Marks a point that all ranks pass in the same order."""
        self._place += 1
        self._post()

    def call(self, what: str) -> None:
        """Raises on the first rank if the second has gone on without this call."""
        while self._rank == 0:
            place, calls, called_at = map(float, self._store.get(self._key).split())
            # Under Sync, it may be so far ahead that its next call is a later one.
            is_later = calls == self._calls + 1 and called_at > self._place
            if calls > self._calls and not is_later:
                break
            if place > self._place:
                raise Error(
                    f"only the main process has come to {what}; all ranks must, since each has "
                    "a state of its own"
                )
            time.sleep(_POLL_SECONDS)
        self._calls, self._called_at = self._calls + 1, self._place
        self._post()

    def close(self) -> None:
        """Says that this rank makes no more calls."""
        atexit.unregister(self.close)
        self._place = math.inf
        with suppress(RuntimeError):  # The store may have ended with the first rank.
            self._post()

    def _post(self) -> None:
        if self._rank == 1:
            self._store.set(self._key, f"{self._place} {self._calls} {self._called_at}")
